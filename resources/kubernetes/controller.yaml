# Installs husk-controller, after install.yaml. docs/controller.md explains it.
#
# The controller itself defines KubeVirt's resources, once it has seen that KubeVirt is not installed.
apiVersion: v1
kind: Namespace
metadata:
  name: husk-controller
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: husk-controller
  namespace: husk-controller
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: husk-controller
rules:
  - apiGroups: [kubevirt.io]
    resources: [virtualmachines]
    verbs: [get, list, watch, patch]
  - apiGroups: [kubevirt.io]
    resources: [virtualmachineinstances, virtualmachineinstancemigrations]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [kubevirt.io]
    resources: [virtualmachines/status, virtualmachineinstancemigrations/status]
    verbs: [patch]
  # Some clusters ask this of whoever names an object as an owner.
  - apiGroups: [kubevirt.io]
    resources:
      - virtualmachines/finalizers
      - virtualmachineinstances/finalizers
      - virtualmachineinstancemigrations/finalizers
    verbs: [update]
  - apiGroups: [instancetype.kubevirt.io]
    resources: ["*"]
    verbs: [get]
  - { apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, delete] }
  # The policy below keeps these two to the pods of VMs.
  - { apiGroups: [""], resources: [pods/exec], verbs: [get, create] }
  - { apiGroups: [""], resources: [pods/resize], verbs: [patch] }
  - { apiGroups: [""], resources: [nodes], verbs: [list, watch] }
  - { apiGroups: [""], resources: [events], verbs: [list, create] }
  - { apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, create] }
  # For the key of a migration. It reads no Secret but its own.
  - { apiGroups: [""], resources: [secrets], verbs: [create] }
  - { apiGroups: [cdi.kubevirt.io], resources: [datavolumes], verbs: [get, create] }
  - { apiGroups: [cdi.kubevirt.io], resources: [datavolumes/source], verbs: [create] }
  - { apiGroups: [cdi.kubevirt.io], resources: [datasources], verbs: [get] }
  - { apiGroups: [k8s.cni.cncf.io], resources: [network-attachment-definitions], verbs: [get] }
  - { apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create] }
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [extension-apiserver-authentication]
    verbs: [get]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [kubevirts.kubevirt.io]
    verbs: [get]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames:
      - virtualmachines.kubevirt.io
      - virtualmachineinstances.kubevirt.io
      - virtualmachineinstancemigrations.kubevirt.io
      - virtualmachineinstancetypes.instancetype.kubevirt.io
      - virtualmachineclusterinstancetypes.instancetype.kubevirt.io
      - virtualmachinepreferences.instancetype.kubevirt.io
      - virtualmachineclusterpreferences.instancetype.kubevirt.io
    verbs: [get, create, patch]
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    resourceNames: [v1.subresources.kubevirt.io]
    verbs: [get, create, patch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [husk-controller]
    verbs: [create, patch]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [husk-controller]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: husk-controller
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: husk-controller }
subjects:
  - { kind: ServiceAccount, name: husk-controller, namespace: husk-controller }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: husk-controller
  namespace: husk-controller
rules:
  - { apiGroups: [""], resources: [secrets], resourceNames: [husk-controller], verbs: [get, patch] }
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, patch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: husk-controller
  namespace: husk-controller
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: husk-controller }
subjects:
  - { kind: ServiceAccount, name: husk-controller, namespace: husk-controller }
---
# RBAC cannot choose pods by the start of their names.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: husk-controller
spec:
  matchConstraints:
    resourceRules:
      - { apiGroups: [""], apiVersions: [v1], operations: ["*"], resources: [pods, pods/exec, pods/resize] }
  matchConditions:
    - name: controller
      expression: request.userInfo.username == 'system:serviceaccount:husk-controller:husk-controller'
  validations:
    - expression: request.name.startsWith('virt-launcher-')
      message: husk-controller may touch only the pods of VMs
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: husk-controller
spec:
  policyName: husk-controller
  validationActions: [Deny]
---
# What Kubernetes' own roles view, edit and admin may do with VMs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: husk:view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - { apiGroups: [kubevirt.io, instancetype.kubevirt.io], resources: ["*"], verbs: [get, list, watch] }
  - apiGroups: [subresources.kubevirt.io]
    resources: ["*/guestosinfo", "*/userlist", "*/filesystemlist"]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: husk:edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [kubevirt.io]
    resources: [virtualmachines, virtualmachineinstances, virtualmachineinstancemigrations]
    verbs: [create, update, patch, delete, deletecollection]
  - apiGroups: [instancetype.kubevirt.io]
    resources: [virtualmachineinstancetypes, virtualmachinepreferences]
    verbs: [create, update, patch, delete, deletecollection]
  - { apiGroups: [subresources.kubevirt.io], resources: ["*"], verbs: [get, update] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: husk:everyone
rules:
  - { apiGroups: [subresources.kubevirt.io], resources: [version], verbs: [get, list] }
  - apiGroups: [instancetype.kubevirt.io]
    resources: [virtualmachineclusterinstancetypes, virtualmachineclusterpreferences]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: husk:everyone
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: husk:everyone }
subjects:
  - { apiGroup: rbac.authorization.k8s.io, kind: Group, name: system:authenticated }
---
apiVersion: v1
kind: Service
metadata:
  name: husk-controller
  namespace: husk-controller
spec:
  selector:
    app.kubernetes.io/name: husk-controller
  ports:
    - { name: https, port: 443, targetPort: https }
---
# A drain needs the eviction webhook, also when both replicas are on the node that it empties.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: husk-controller
  namespace: husk-controller
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: husk-controller
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: husk-controller
  namespace: husk-controller
  labels:
    app.kubernetes.io/name: husk-controller
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: husk-controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: husk-controller
    spec:
      nodeSelector:
        kubernetes.io/arch: amd64
        kubernetes.io/os: linux
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: husk-controller
      serviceAccountName: husk-controller
      securityContext:
        runAsNonRoot: true
        # On OpenShift, leave this out, and add --any-user to the command.
        runAsUser: 107
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: husk-controller
          image: localhost/husk:0.1.0
          command: [/usr/bin/husk-controller]
          env:
            # The image of the VMs' pods.
            - name: HUSK_IMAGE
              value: localhost/husk:0.1.0
          ports:
            - { name: https, containerPort: 8443 }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            readOnlyRootFilesystem: true
          resources:
            requests:
              # With less than a vCPU's request, busy VMs on its node could cost it its lease.
              cpu: 100m
              memory: 32Mi
          terminationMessagePolicy: FallbackToLogsOnError
          readinessProbe:
            httpGet: { scheme: HTTPS, port: https, path: /healthz }
            periodSeconds: 10
            timeoutSeconds: 10
          livenessProbe:
            httpGet: { scheme: HTTPS, port: https, path: /healthz }
            periodSeconds: 30
            timeoutSeconds: 10
