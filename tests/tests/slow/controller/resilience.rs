//! The controller's own failures, and a node's.

use husk_tests::*;
use rustix::process::Signal;

use super::kubelet::Kubelet;
use crate::kubevirt_api::{condition, virtual_machine};

#[test]
fn a_vm_outlives_its_controller_and_is_never_started_twice() {
    let (mut first, node) = (Controller::start(&[]), Kubelet::new("outlives"));
    let mut second = Controller::spawn(&["--port=8443"]);
    node.apply(virtual_machine("vm", "Always"));
    let pod = node.run("vm");
    let version = |object| node.get(object)["metadata"]["resourceVersion"].clone();
    node.wait("vm/vm", "/status/ready", true);
    let settled = ["vm/vm", "vmi/vm"].map(version);
    assert!(!second.process.stderr.text().contains("is the leader"));

    first.process.signal(Signal::TERM);
    second.process.stderr.expect("is the leader");
    // It has now looked at the VM, and found nothing to write.
    second
        .process
        .stderr
        .expect(&format!("asking outlives/{pod}"));
    assert_eq!(["vm/vm", "vmi/vm"].map(version), settled);

    node.report_node("Unknown");
    let vm = node.wait_status("vm", "Unknown");
    assert_eq!(condition(&vm, "Ready")["reason"], "NodeUnresponsive");
    node.kubectl(&format!("delete pod {pod} --wait=false"));
    node.report_node("True");
    node.wait_until("vm/vm", "noticed", |vm| {
        condition(vm, "Ready")["reason"] == "PodTerminating"
    });
    assert_eq!(node.pods("vm").len(), 1);
    node.remove(&pod);
    node.wait_event("vm", "its pod was deleted");
    assert_eq!(first.process.exit_code(), 0);
}

#[test]
fn a_pod_that_has_lost_its_owner_still_keeps_the_next_from_starting() {
    let (_controller, node) = (Controller::start(&[]), Kubelet::new("orphan"));
    node.apply(virtual_machine("vm", "Always"));
    let pod = node.run("vm");
    node.kubectl("delete vmi vm --cascade=orphan --wait=false");
    node.wait_until(&format!("pod/{pod}"), "lost its owner", |pod| {
        pod["metadata"]["ownerReferences"].is_null()
    });
    node.wait("vmi/vm", "/metadata/finalizers/1", Value::Null);
    // The controller has seen all that once it has started another VM.
    node.apply(virtual_machine("other", "Always"));
    node.run("other");
    assert_eq!(node.pods("vm").len(), 1);
    node.remove(&pod);
    node.run("vm");
}

#[test]
fn a_guest_that_is_lost_just_after_a_move_has_crashed() {
    let (_controller, node) = (Controller::start(&[]), Kubelet::new("lost"));
    let mut vm = virtual_machine("vm", "RerunOnFailure");
    vm["spec"]["template"]["spec"]["domain"]["devices"]["interfaces"] =
        json!([{"name": "default", "masquerade": {}}]);
    node.apply(vm);
    let source = node.run("vm");
    node.put("vm/vm/migrate", json!({})).unwrap();
    let target = node.take(&node.new_pod("vm"));
    node.wait("vmi/vm", "/status/migrationState/targetNode", "lost");
    node.end(&source, 0);
    node.end(&target, 137);
    node.new_pod("vm");
}

#[test]
fn health_fails_when_a_watch_stalls_and_certificates_renew_themselves() {
    let mut controller = Controller::start(&["--stall-timeout=4s", "--certificate-period=4s"]);
    let health = || shell("curl -sk --noproxy '*' https://localhost/healthz");
    let certificate = || shell("openssl s_client -connect localhost:443 </dev/null | openssl x509");
    wait_until("good health", || health() == "\"ok\"");
    let first = certificate();

    // The lease is still renewed, and the process still answers.
    let manifest = include_str!("../../../../resources/kubernetes/controller.yaml");
    let role = manifest
        .split("---")
        .find(|object| object.contains("[nodes], verbs: [list, watch]"))
        .unwrap();
    kubectl_apply(&role.replace("[nodes], verbs: [list, watch]", "[nodes], verbs: [list]"));
    wait_until("bad health", || {
        health().contains("the watch of nodes is silent")
    });
    kubectl_apply(role);
    wait_until("good health again", || health() == "\"ok\"");
    assert!(controller.process.status().is_none());

    wait_until("a new certificate", || certificate() != first);
    wait_until("the API server to trust it", Controller::is_serving);
    // These certificates are too short-lived for the next test.
    drop(controller);
    kubectl("-n husk-controller delete secret husk-controller");
}

#[test]
fn an_installed_kubevirt_is_left_alone() {
    Controller::install();
    let definition = include_str!("../cluster/cdi.yaml").replace("cdi.kubevirt.io", "kubevirt.io");
    kubectl_apply(
        &definition
            .replace("datavolumes", "kubevirts")
            .replace("DataVolume", "KubeVirt"),
    );
    let mut controller = Controller::spawn(&[]);
    let (code, said) = (
        controller.process.exit_code(),
        controller.process.stderr.finish(),
    );
    kubectl("delete crd kubevirts.kubevirt.io");
    assert_eq!(code, 1);
    assert_contains(&said, "KubeVirt is installed");
}
