apiVersion: kubevirt.io/v1
kind: VirtualMachine
metadata:
  name: imported
spec:
  runStrategy: Always
  instancetype: { name: d1.nano }
  dataVolumeTemplates:
    - metadata: { name: imported }
      spec:
        source: { blank: {} }
        pvc: { resources: { requests: { storage: 1Gi } } }
  template:
    spec:
      domain: { devices: {} }
      volumes:
        - { name: root, dataVolume: { name: imported } }
        - { name: tools, containerDisk: { image: "localhost/cloud-disk:test" } }
