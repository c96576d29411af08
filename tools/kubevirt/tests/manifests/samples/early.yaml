apiVersion: kubevirt.io/v1alpha1
kind: VirtualMachine
metadata:
  name: first
spec:
  domain:
    resources:
      requests:
        memory: 64M
    machine:
      type: ""
    devices:
      disks:
        - name: boot
          volumeName: image
          disk:
            bus: virtio
  volumes:
    - name: image
      registryDisk:
        image: example.org/disks/tiny:1
---
apiVersion: kubevirt.io/v1alpha1
kind: OfflineVirtualMachine
metadata:
  name: second
spec:
  running: false
  template:
    spec:
      domain:
        firmware:
          kernelBoot:
            kernelArgs: console=ttyS0
            container:
              image: example.org/kernels/small:1
              kernelPath: /boot/vmlinuz
              initrdPath: /boot/initrd
        devices:
          autoattachPodInterface: false
