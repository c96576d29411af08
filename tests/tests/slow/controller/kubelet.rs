//! What a kubelet would report of a VM's pod.

use std::ops::Deref;

use husk_tests::*;

use crate::kubevirt_api::Namespace;

/// The address of every pod, which is the test's own.
pub const POD_ADDRESS: &str = "10.200.0.1";

/// A namespace, and a node of the same name that has its pods.
pub struct Kubelet(Namespace);

impl Deref for Kubelet {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.0
    }
}

impl Kubelet {
    pub fn new(name: &'static str) -> Self {
        let kubelet = Self(Namespace::new(name));
        kubelet.apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}}));
        kubelet.report_node("True");
        kubelet
    }

    pub fn report_node(&self, ready: &str) {
        let status = json!({"status": {"conditions": [{"type": "Ready", "status": ready}]}});
        self.patch(&format!("node/{} --subresource status", self.0.0), status);
    }

    pub fn pods(&self, vm: &str) -> Vec<Value> {
        let list = self.get(&format!("pods -l husk.io/vm={vm}"));
        list["items"].as_array().cloned().unwrap_or_default()
    }

    /// Waits for a pod of the VM that is on no node yet.
    #[track_caller]
    pub fn new_pod(&self, vm: &str) -> Value {
        let is_new = |pod: &Value| pod["spec"]["nodeName"].is_null();
        wait_for(&format!("a new pod of {vm}"), || {
            self.pods(vm).into_iter().find(is_new)
        })
    }

    /// Takes the VM's new pod, and waits until the VM is running. Gives the pod's name.
    #[track_caller]
    pub fn run(&self, vm: &str) -> String {
        let name = self.take(&self.new_pod(vm));
        self.wait_status(vm, "Running");
        name
    }

    /// Binds the pod to the node, and says that it is ready. Gives its name.
    pub fn take(&self, pod: &Value) -> String {
        let name = pod["metadata"]["name"].as_str().unwrap();
        let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}, "target": {"name": self.0.0}});
        self.try_kubectl("create --validate=false -f -", binding)
            .unwrap();
        self.report(name, "Running", json!({"running": {}}));
        name.into()
    }

    pub fn evict(&self, pod: &str, query: &str) -> Result<String, String> {
        let eviction =
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
        let path = format!("/api/v1/namespaces/{}/pods/{pod}/eviction{query}", self.0.0);
        self.try_kubectl(&format!("create --raw {path} -f -"), eviction)
    }

    pub fn end(&self, pod: &str, exit_code: u8) {
        let phase = if exit_code == 0 {
            "Succeeded"
        } else {
            "Failed"
        };
        self.report(
            pod,
            phase,
            json!({"terminated": {"exitCode": exit_code, "message": "husk: the disk is gone"}}),
        );
    }

    /// Waits until the pod requests this much of a resource, and then grants all its requests.
    #[track_caller]
    pub fn grant(&self, pod: &str, resource: &str, amount: &str) {
        const REQUESTS: &str = "/spec/containers/0/resources/requests";
        let pod = format!("pod/{pod}");
        let resized = self.wait(&pod, &format!("{REQUESTS}/{resource}"), amount);
        let mut statuses = resized["status"]["containerStatuses"].clone();
        statuses[0]["allocatedResources"] = resized.pointer(REQUESTS).unwrap().clone();
        self.patch(
            &format!("{pod} --subresource status"),
            json!({"status": {"containerStatuses": statuses}}),
        );
    }

    /// Waits until the pod is being deleted, and then finishes that.
    #[track_caller]
    pub fn remove(&self, pod: &str) {
        let is_deleting = |pod: &Value| pod["metadata"]["deletionTimestamp"].is_string();
        self.wait_until(&format!("pod/{pod}"), "been deleted", is_deleting);
        self.kubectl(&format!("delete pod {pod} --force"));
    }

    fn report(&self, pod: &str, phase: &str, state: Value) {
        let is_ready = phase == "Running";
        let status = json!({
            "phase": phase,
            "podIP": POD_ADDRESS,
            "podIPs": [{"ip": POD_ADDRESS}],
            "conditions": [{"type": "Ready", "status": if is_ready { "True" } else { "False" }}],
            // By `resources`, the API server knows that the kubelet can resize the pod.
            "containerStatuses": [{"name": "vm", "state": state, "ready": is_ready, "resources": {}}],
        });
        self.patch(
            &format!("pod/{pod} --subresource status"),
            json!({"status": status}),
        );
    }

    #[track_caller]
    pub fn wait_event(&self, vm: &str, text: &str) {
        let list = format!(
            "get events --field-selector involvedObject.kind=VirtualMachine,involvedObject.name={vm}"
        );
        wait_until(text, || self.kubectl(&list).contains(text));
    }
}
