//! The kinds of object that the controller reads or writes.

/// A kind, and where the API server has it.
#[derive(Debug, PartialEq, Eq)]
pub struct Kind {
    pub api_version: &'static str,
    pub name: &'static str,
    pub plural: &'static str,
}

macro_rules! kinds {
    ($($version:literal { $($constant:ident: $name:literal $plural:literal,)* })*) => {$($(
        pub const $constant: &Kind = &Kind { api_version: $version, name: $name, plural: $plural };
    )*)*};
}

kinds! {
    "kubevirt.io/v1" {
        VM: "VirtualMachine" "virtualmachines",
        INSTANCE: "VirtualMachineInstance" "virtualmachineinstances",
        MIGRATION: "VirtualMachineInstanceMigration" "virtualmachineinstancemigrations",
    }
    "instancetype.kubevirt.io/v1beta1" {
        INSTANCETYPE: "VirtualMachineInstancetype" "virtualmachineinstancetypes",
        CLUSTER_INSTANCETYPE: "VirtualMachineClusterInstancetype" "virtualmachineclusterinstancetypes",
        PREFERENCE: "VirtualMachinePreference" "virtualmachinepreferences",
        CLUSTER_PREFERENCE: "VirtualMachineClusterPreference" "virtualmachineclusterpreferences",
    }
    "cdi.kubevirt.io/v1beta1" {
        DATA_VOLUME: "DataVolume" "datavolumes",
        DATA_SOURCE: "DataSource" "datasources",
    }
    "k8s.cni.cncf.io/v1" {
        NETWORK_ATTACHMENT: "NetworkAttachmentDefinition" "network-attachment-definitions",
    }
    "v1" {
        CLAIM: "PersistentVolumeClaim" "persistentvolumeclaims",
        CONFIG_MAP: "ConfigMap" "configmaps",
        EVENT: "Event" "events",
        NODE: "Node" "nodes",
        POD: "Pod" "pods",
        SECRET: "Secret" "secrets",
        SERVICE_ACCOUNT: "ServiceAccount" "serviceaccounts",
    }
    "admissionregistration.k8s.io/v1" {
        MUTATING_WEBHOOKS: "MutatingWebhookConfiguration" "mutatingwebhookconfigurations",
        VALIDATING_WEBHOOKS: "ValidatingWebhookConfiguration" "validatingwebhookconfigurations",
    }
    "apiextensions.k8s.io/v1" { CRD: "CustomResourceDefinition" "customresourcedefinitions", }
    "apiregistration.k8s.io/v1" { API_SERVICE: "APIService" "apiservices", }
    "authentication.k8s.io/v1" { SELF_REVIEW: "SelfSubjectReview" "selfsubjectreviews", }
    "authorization.k8s.io/v1" { ACCESS_REVIEW: "SubjectAccessReview" "subjectaccessreviews", }
    "coordination.k8s.io/v1" { LEASE: "Lease" "leases", }
    "rbac.authorization.k8s.io/v1" { CLUSTER_ROLE: "ClusterRole" "clusterroles", }
}

impl Kind {
    /// Empty for the core group.
    pub fn group(&self) -> &'static str {
        self.api_version
            .rsplit_once('/')
            .map_or("", |(group, _)| group)
    }

    /// The path of the objects in `namespace`, or of all if that is empty.
    pub fn path(&self, namespace: &str) -> String {
        let root = if self.group().is_empty() {
            "api"
        } else {
            "apis"
        };
        let Self {
            api_version,
            plural,
            ..
        } = self;
        match namespace {
            "" => format!("/{root}/{api_version}/{plural}"),
            _ => format!("/{root}/{api_version}/namespaces/{namespace}/{plural}"),
        }
    }
}
