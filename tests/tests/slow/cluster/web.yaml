apiVersion: v1
kind: Namespace
metadata:
  name: vms
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: kubevirt.io/v1
kind: VirtualMachine
metadata:
  name: web
  namespace: vms
spec:
  runStrategy: Always
  template:
    metadata:
      labels:
        app: web
    spec:
      terminationGracePeriodSeconds: 300
      readinessProbe:
        exec:
          command: [/usr/bin/test, -e, /run/cluster-api/bootstrap-success.complete]
        initialDelaySeconds: 10
        periodSeconds: 20
        timeoutSeconds: 15
      domain:
        resources:
          requests: { memory: 512Mi }
          limits: { memory: 512Mi }
        devices:
          rng: {}
          disks:
            - { name: root, disk: { bus: virtio } }
            - { name: seed, disk: { bus: virtio } }
      volumes:
        - name: root
          containerDisk:
            image: localhost/cloud-disk:test
        - name: seed
          cloudInitNoCloud:
            userData: |
              #cloud-config
              write_files:
                - path: /run/cluster-api/bootstrap-success.complete
                  content: success
---
apiVersion: v1
kind: Service
metadata:
  name: web
  namespace: vms
spec:
  clusterIP: 10.96.0.22
  selector:
    app: web
  ports:
    - port: 2222
      targetPort: 22
