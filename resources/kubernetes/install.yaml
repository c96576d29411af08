# Installs husk-node on every x86-64 Linux node. docs/kubernetes.md explains it.
apiVersion: v1
kind: Namespace
metadata:
  name: husk-system
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: husk-node
  namespace: husk-system
  labels:
    app.kubernetes.io/name: husk-node
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: husk-node
  template:
    metadata:
      labels:
        app.kubernetes.io/name: husk-node
    spec:
      nodeSelector:
        kubernetes.io/arch: amd64
        kubernetes.io/os: linux
      # VMs may tolerate any taint, so the plugin has to.
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      # The jailer finds a pod's process, and enters its namespaces and cgroup.
      hostPID: true
      containers:
        - name: husk-node
          image: localhost/husk:0.1.0
          command: [/usr/bin/husk-node, --host-dev=/host/dev]
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          startupProbe:
            exec:
              command: [/usr/bin/husk-node, check]
            periodSeconds: 5
            timeoutSeconds: 25
            failureThreshold: 36
          livenessProbe:
            exec:
              command: [/usr/bin/husk-node, check]
            periodSeconds: 60
            timeoutSeconds: 25
          volumeMounts:
            - { name: state, mountPath: /var/lib/husk }
            - { name: plugins, mountPath: /var/lib/kubelet/device-plugins }
            - { name: cgroups, mountPath: /sys/fs/cgroup }
            - { name: dev, mountPath: /host/dev }
      volumes:
        - name: state
          hostPath: { path: /var/lib/husk, type: DirectoryOrCreate }
        - name: plugins
          hostPath: { path: /var/lib/kubelet/device-plugins, type: Directory }
        - name: cgroups
          hostPath: { path: /sys/fs/cgroup, type: Directory }
        - name: dev
          hostPath: { path: /dev, type: Directory }
