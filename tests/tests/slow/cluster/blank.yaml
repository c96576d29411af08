# A VM with nothing to boot, so its container starts again and again.
apiVersion: kubevirt.io/v1
kind: VirtualMachine
metadata:
  name: blank
  namespace: vms
spec:
  running: true
  template:
    spec:
      domain:
        memory: { guest: 64Mi }
      volumes:
        - name: empty
          emptyDisk: { capacity: 1Mi }
