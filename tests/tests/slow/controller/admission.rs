//! What is refused at `kubectl apply`, and what is filled in.

use husk_tests::*;

use super::kubelet::Kubelet;
use crate::kubevirt_api::{CLUSTER_API_MACHINE, virtual_machine};

const UUID: &str = "/spec/template/spec/domain/firmware/uuid";

#[test]
fn a_manifest_is_checked_as_it_is_applied() {
    let (_controller, node) = (Controller::start(&[]), Kubelet::new("checked"));
    let mut vm = virtual_machine("vm", "Always");
    vm["spec"]["instancetype"] = json!({"kind": "VirtualMachineInstancetype", "name": "own"});
    let domain = &mut vm["spec"]["template"]["spec"]["domain"];
    domain.as_object_mut().unwrap().remove("memory");
    domain["devices"]["interfaces"][0]["model"] = json!("e1000");

    let mut bad = vm.clone();
    bad["spec"]["template"]["spec"]["domain"]["devices"]["gpus"] = json!([{"name": "gpu"}]);
    bad["spec"]["template"]["spec"]["hostnme"] = json!("vm");
    let refusal = node.try_kubectl("apply -f -", bad).unwrap_err();
    for finding in [
        "gpus: is not supported",
        "did you mean hostname?",
        "neither built in nor in the cluster",
    ] {
        assert_contains(&refusal, finding);
    }

    let mut size = json!({
        "apiVersion": "instancetype.kubevirt.io/v1beta1",
        "kind": "VirtualMachineInstancetype",
        "metadata": {"name": "own"},
        "spec": {"cpu": {"guest": 3}, "memory": {"guest": "256Mi"}},
    });
    node.apply(&size);
    size["spec"]["memroy"] = json!({});
    assert_contains(
        &node.try_kubectl("apply -f -", size).unwrap_err(),
        "did you mean memory?",
    );
    assert_contains(
        &node.apply(&vm),
        "Warning: spec.template.spec.domain.devices.interfaces[0].model",
    );
    node.run("vm");
    assert_eq!(node.get("vmi/vm")["spec"]["domain"]["cpu"]["sockets"], 3);

    let uuid = node.get("vm/vm").pointer(UUID).unwrap().clone();
    node.try_kubectl("replace -f -", &vm).unwrap();
    assert_eq!(node.get("vm/vm").pointer(UUID), Some(&uuid));
    node.patch("vmi/vm", json!({"status": {"phase": "Failed"}}));
    assert_eq!(node.get("vmi/vm")["status"]["phase"], "Running");
    // So a Go client sends back what it has read.
    let domain = json!({"resources": {}, "memory": {"guest": "0.25Gi"}});
    node.patch(
        "vmi/vm",
        json!({"metadata": {"labels": {"a": "b"}}, "spec": {"domain": domain}}),
    );
    assert_eq!(
        node.get("vmi/vm")["spec"]["domain"]["memory"]["guest"],
        "256Mi"
    );
    let change = r#"patch vmi/vm --type merge -p {"spec":{"hostname":"other"}}"#;
    assert_contains(
        &node.try_kubectl(change, "").unwrap_err(),
        "cannot be changed",
    );
}

#[test]
fn a_vm_gives_nobody_a_secret_that_they_could_not_read() {
    let (_controller, node) = (Controller::start(&[]), Kubelet::new("rights"));
    node.kubectl("create role vms --verb create --resource virtualmachines.kubevirt.io");
    node.kubectl("create rolebinding vms --role vms --user author");
    let (_, machine) = CLUSTER_API_MACHINE.split_once("---").unwrap();
    let create = || node.try_kubectl("create --as author -f -", machine);
    wait_until("a refusal", || {
        create()
            .unwrap_err()
            .contains("author may not get secrets machine-userdata")
    });
    node.kubectl(
        "create role secret --verb get --resource secrets --resource-name machine-userdata",
    );
    node.kubectl("create rolebinding secret --role secret --user author");
    wait_until("the right to count", || create().is_ok());

    // The controller's own account reaches no Secret, and no pod that is not a VM's.
    let own = "--as system:serviceaccount:husk-controller:husk-controller";
    assert!(
        node.try_kubectl(&format!("auth can-i get secrets {own}"), "")
            .is_err()
    );
    let other_pod = format!("-n default run other --image none --dry-run=server {own}");
    wait_until("the policy", || {
        try_kubectl(&other_pod, "").is_err_and(|why| why.contains("only the pods of VMs"))
    });
    // Its namespace is restricted, and has let its pods in.
    wait_until("the controller's pods", || {
        kubectl("-n husk-controller get pods -o name")
            .lines()
            .count()
            == 2
    });
}
