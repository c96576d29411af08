apiVersion: v1
kind: Pod
metadata:
  name: client
spec:
  containers:
    - name: shell
      image: localhost/busybox:test
---
# It has not requested husk.io/kvm. Even given the socket, it has no valid secret.
apiVersion: v1
kind: Pod
metadata:
  name: no-slot
spec:
  restartPolicy: Never
  containers:
    - name: vm
      image: HUSK_IMAGE
      args: [run, --disk, /usr/share/seabios/bios.bin]
      env:
        - { name: HUSK_NODE_SOCKET, value: /node/node.sock }
        - { name: HUSK_SECRET, value: "0.00000000000000000000000000000000" }
      volumeMounts:
        - { name: node, mountPath: /node }
  volumes:
    - name: node
      hostPath: { path: /var/lib/husk/pods }
