# The claims of web.yaml, and the volumes that a provisioner would make for them.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: files }
spec:
  accessModes: [ReadWriteOnce]
  volumeMode: Filesystem
  resources: { requests: { storage: 32Mi } }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: block }
spec:
  accessModes: [ReadWriteOnce]
  volumeMode: Block
  resources: { requests: { storage: 32Mi } }
---
apiVersion: v1
kind: PersistentVolume
metadata: { name: files }
spec:
  accessModes: [ReadWriteOnce]
  capacity: { storage: 32Mi }
  volumeMode: Filesystem
  claimRef: { namespace: vms, name: files }
  local: { path: /run/volumes/files }
  nodeAffinity:
    required:
      nodeSelectorTerms: [{ matchExpressions: [{ key: kubernetes.io/os, operator: Exists }] }]
---
apiVersion: v1
kind: PersistentVolume
metadata: { name: block }
spec:
  accessModes: [ReadWriteOnce]
  capacity: { storage: 32Mi }
  volumeMode: Block
  claimRef: { namespace: vms, name: block }
  local: { path: /run/volumes/block }
  nodeAffinity:
    required:
      nodeSelectorTerms: [{ matchExpressions: [{ key: kubernetes.io/os, operator: Exists }] }]
---
apiVersion: v1
kind: PersistentVolume
metadata: { name: web-uefi-vars }
spec:
  accessModes: [ReadWriteOnce]
  capacity: { storage: 32Mi }
  volumeMode: Filesystem
  claimRef: { namespace: vms, name: web-uefi-vars }
  local: { path: /run/volumes/uefi }
  nodeAffinity:
    required:
      nodeSelectorTerms: [{ matchExpressions: [{ key: kubernetes.io/os, operator: Exists }] }]
