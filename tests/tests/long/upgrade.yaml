apiVersion: kubevirt.io/v1
kind: VirtualMachineInstance
metadata:
  name: NAME
spec:
  domain:
    memory: { guest: 128Mi }
    firmware:
      kernelBoot:
        kernelArgs: console=ttyS0 quiet
        container: { image: "localhost/guest:test", kernelPath: /vmlinux, initrdPath: /initramfs.cpio }
    devices:
      interfaces:
        - { name: default, masquerade: {} }
  readinessProbe:
    tcpSocket: { port: 80 }
    timeoutSeconds: 5
  networks:
    - { name: default, pod: {} }
