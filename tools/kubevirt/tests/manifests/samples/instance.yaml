apiVersion: kubevirt.io/v1
kind: VirtualMachineInstance
metadata:
  name: web
  labels:
    app: web
spec:
  domain:
    cpu:
      cores: 2
    memory:
      guest: 1Gi
    devices:
      disks:
        - name: root
          bootOrder: 1
          disk:
            bus: virtio
        - name: seed
          disk:
            bus: virtio
  readinessProbe:
    exec:
      command: [sh, -c, 'test -e "$(echo /run/done)"']
    timeoutSeconds: 5
  volumes:
    - name: root
      containerDisk:
        image: example.org/disks/debian:12
    - name: seed
      cloudInitNoCloud:
        userData: |
          #cloud-config
          runcmd: [touch /run/done]
