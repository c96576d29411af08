# Installs husk-node on every x86-64 Linux node. docs/kubernetes.md explains it.
apiVersion: v1
kind: Namespace
metadata:
  name: husk-system
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
# GKE admits system-node-critical pods only to namespaces that have a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: critical-pods
  namespace: husk-system
spec:
  hard:
    pods: 1G
  scopeSelector:
    matchExpressions:
      - { scopeName: PriorityClass, operator: In, values: [system-node-critical] }
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: husk-node
  namespace: husk-system
---
# OpenShift admits a privileged pod only if its account has this. Elsewhere it grants nothing.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: husk-node
  namespace: husk-system
rules:
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: husk-node
  namespace: husk-system
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: husk-node }
subjects:
  - { kind: ServiceAccount, name: husk-node, namespace: husk-system }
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
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9703"
    spec:
      nodeSelector:
        kubernetes.io/arch: amd64
        kubernetes.io/os: linux
      # VMs may tolerate any taint, so the plugin has to.
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      serviceAccountName: husk-node
      automountServiceAccountToken: false
      # The jailer finds a pod's process, and enters its namespaces and cgroup.
      hostPID: true
      containers:
        - name: husk-node
          image: localhost/husk:0.1.0
          # Leave out --no-pod-devices if pods run a VMM of their own, and not `husk run`.
          command: [/usr/bin/husk-node, --host-dev=/host/dev, --no-pod-devices, --metrics-port=9703]
          ports:
            - { name: metrics, containerPort: 9703 }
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
            - { name: pod-resources, mountPath: /var/lib/kubelet/pod-resources }
            - { name: cgroups, mountPath: /sys/fs/cgroup }
            - { name: dev, mountPath: /host/dev }
      volumes:
        - name: state
          hostPath: { path: /var/lib/husk, type: DirectoryOrCreate }
        # The kubelet keeps this folder here whatever its --root-dir is.
        - name: plugins
          hostPath: { path: /var/lib/kubelet/device-plugins, type: Directory }
        # This one is under --root-dir. Only the metrics need it.
        - name: pod-resources
          hostPath: { path: /var/lib/kubelet/pod-resources, type: DirectoryOrCreate }
        - name: cgroups
          hostPath: { path: /sys/fs/cgroup, type: Directory }
        - name: dev
          hostPath: { path: /dev, type: Directory }
