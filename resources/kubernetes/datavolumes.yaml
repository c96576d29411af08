# For clusters that have CDI, on Kubernetes 1.30 or later. docs/kubevirt-storage.md explains it.
#
# On storage without a CSI driver, CDI does not start an import while any pod names the claim. This
# keeps a VM's pod from being made until then. Its StatefulSet tries again by itself.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: husk-waits-for-datavolumes
spec:
  failurePolicy: Ignore
  paramKind: { apiVersion: cdi.kubevirt.io/v1beta1, kind: DataVolume }
  matchConstraints:
    objectSelector:
      matchExpressions:
        - { key: husk.io/vm, operator: Exists }
    resourceRules:
      - { apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods] }
  validations:
    # With a populator, the claim is not bound until it is full, so the pod can wait for it.
    - expression: >-
        params.?status.?phase.orValue('') == 'Succeeded' ||
        params.metadata.?annotations[?'cdi.kubevirt.io/storage.usePopulator'].orValue('') == 'true' ||
        !object.spec.?volumes.orValue([]).exists(volume,
          volume.?persistentVolumeClaim.?claimName.orValue('') == params.metadata.name)
      messageExpression: "'the VM waits until the DataVolume ' + params.metadata.name + ' has been imported'"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: husk-waits-for-datavolumes
spec:
  policyName: husk-waits-for-datavolumes
  validationActions: [Deny]
  # Each DataVolume in the pod's namespace.
  paramRef:
    selector: {}
    parameterNotFoundAction: Allow
