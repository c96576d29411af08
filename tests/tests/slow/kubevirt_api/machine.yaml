apiVersion: v1
kind: Secret
metadata:
  name: machine-userdata
stringData:
  userdata: |
    ## template: jinja
    #cloud-config
    runcmd:
      - mkdir -p /run/cluster-api && echo success >/run/cluster-api/bootstrap-success.complete
---
# The nulls and the empty objects are what a Go client sends.
apiVersion: kubevirt.io/v1
kind: VirtualMachine
metadata:
  name: machine
  creationTimestamp: null
  labels: &labels
    kubevirt.io/vm: machine
    name: machine
    cluster.x-k8s.io/role: control-plane
    cluster.x-k8s.io/cluster-name: tenant
spec:
  runStrategy: Always
  template:
    metadata:
      creationTimestamp: null
      labels: *labels
    spec:
      evictionStrategy: External
      domain:
        cpu: { cores: 2 }
        memory: { guest: 4Gi }
        resources: {}
        devices:
          networkInterfaceMultiqueue: true
          disks:
            - { name: containervolume, disk: { bus: virtio } }
            - { name: cloudinitvolume, disk: { bus: virtio } }
      volumes:
        - name: containervolume
          containerDisk: { image: "localhost/cloud-disk:test" }
        - name: cloudinitvolume
          cloudInitConfigDrive:
            secretRef: { name: machine-userdata }
status: {}
