//! Run strategies, storage, status and streams.

use std::io::Write;
use std::net::TcpListener;

use husk_tests::*;

use super::kubelet::{Kubelet, POD_ADDRESS};
use crate::kubevirt_api::{CLUSTER_API_MACHINE, condition, virtual_machine};

#[test]
fn a_manual_vm_runs_only_when_it_is_asked_to() {
    let (_controller, node) = (Controller::start(&[]), Kubelet::new("manual"));
    let call = |action: &str| node.put(&format!("vm/vm/{action}"), json!({}));
    node.apply(virtual_machine("vm", "Manual"));
    assert_eq!(
        condition(&node.wait_status("vm", "Stopped"), "Ready")["reason"],
        "VMINotExists"
    );
    assert_contains(&call("stop").unwrap_err(), "VM is not running");
    node.put("vm/vm/start", json!({"dryRun": ["All"]})).unwrap();
    assert!(node.get("vm/vm")["status"]["stateChangeRequests"].is_null());

    call("start").unwrap();
    node.wait_status("vm", "ErrorUnschedulable");
    node.wait_event("vm", "Unschedulable");
    let pod = node.run("vm");
    assert_contains(&call("start").unwrap_err(), "VM is already running");
    let row = node.kubectl("get vmis --no-headers");
    assert_eq!(
        Vec::from_iter(row.split_whitespace().skip(2)),
        ["Running", POD_ADDRESS, "manual", "True"]
    );

    // The next pod is not made while the last one may still run.
    call("restart").unwrap();
    node.wait_status("vm", "Stopping");
    assert_eq!(node.pods("vm").len(), 1);
    node.remove(&pod);
    let pod = node.run("vm");

    node.end(&pod, 0);
    node.wait_status("vm", "Stopped");
    node.apply(virtual_machine("vm", "Manual"));
    assert_contains(&call("stop").unwrap_err(), "VM is not running");
    assert_eq!(node.get("vmi/vm")["status"]["phase"], "Succeeded");

    call("start").unwrap();
    let pod = node.run("vm");
    node.kubectl("delete vm vm --wait=false");
    node.wait_status("vm", "Terminating");
    node.remove(&pod);
    node.wait("vm/vm", "", Value::Null);
    assert!(node.get("vmi/vm").is_null());
}

#[test]
fn each_strategy_answers_a_crash_and_a_shutdown_in_its_own_way() {
    let (_controller, node) = (Controller::start(&[]), Kubelet::new("strategies"));
    let vms = [
        ("always", "Always"),
        ("rerun", "RerunOnFailure"),
        ("once", "Once"),
    ];
    node.apply(json!({"apiVersion": "v1", "kind": "List", "items": vms.map(|(name, strategy)| virtual_machine(name, strategy))}));
    for (name, _) in vms {
        node.end(&node.run(name), 125);
    }
    for name in ["always", "rerun"] {
        node.wait_event(name, "the disk is gone");
        let pod = node.run(name);
        let failure = &node.get(&format!("vm/{name}"))["status"]["startFailure"];
        let made_at = &node.get(&format!("pod/{pod}"))["metadata"]["creationTimestamp"];
        assert_eq!(failure["consecutiveFailCount"], 1);
        assert!(made_at.as_str() >= failure["retryAfterTimestamp"].as_str());
        node.end(&pod, 0);
    }
    let pod = node.run("always");
    node.wait("vmi/rerun", "", Value::Null);
    node.wait_status("rerun", "Stopped");
    assert_eq!(node.get("vmi/once")["status"]["phase"], "Failed");

    node.put("vm/always/stop", json!({"gracePeriod": 0}))
        .unwrap();
    node.wait(
        &format!("pod/{pod}"),
        "/metadata/deletionGracePeriodSeconds",
        1,
    );
    node.remove(&pod);
    assert_eq!(
        node.wait_status("always", "Stopped")["spec"]["runStrategy"],
        "Halted"
    );
    assert!(node.pods("rerun").is_empty());
}

#[test]
fn a_vm_waits_for_its_volumes_and_says_so() {
    let (_controller, node) = (Controller::start(&[]), Kubelet::new("storage"));
    kubectl_apply(include_str!("../cluster/cdi.yaml"));
    kubectl("wait --for condition=Established crd/datavolumes.cdi.kubevirt.io");
    let mut vm = virtual_machine("vm", "Always");
    vm["spec"]["template"]["spec"]["volumes"] =
        json!([{"name": "root", "dataVolume": {"name": "root"}}]);
    let template =
        |source| json!([{"metadata": {"name": "root"}, "spec": {"source": source, "storage": {}}}]);
    // The source in its own namespace must not hide the other.
    vm["spec"]["dataVolumeTemplates"] = template(
        json!({"dataSource": {"name": "own"}, "pvc": {"namespace": "default", "name": "other"}}),
    );
    node.apply(&vm);
    node.wait_event(
        "vm",
        "the service account default may not create datavolumes/source",
    );

    vm["spec"]["dataVolumeTemplates"] = template(json!({"blank": {}}));
    node.apply(&vm);
    node.wait_status("vm", "Provisioning");
    node.wait_event("vm", "the DataVolume root is not ready yet");
    assert!(node.pods("vm").is_empty());
    let spec = json!({"accessModes": ["ReadWriteOnce"], "volumeMode": "Block", "resources": {"requests": {"storage": "1Gi"}}});
    node.apply(json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "root"}, "spec": spec}));
    node.patch("datavolume/root", json!({"status": {"phase": "Succeeded"}}));
    assert_eq!(
        node.new_pod("vm")["spec"]["containers"][0]["volumeDevices"][0]["devicePath"],
        "/volumes/root"
    );
    let vm = node.wait_until("vm/vm", "a pod", |vm| {
        condition(vm, "LiveMigratable")["reason"] == "DisksNotLiveMigratable"
    });
    assert_eq!(
        node.get("datavolume/root")["metadata"]["ownerReferences"][0]["uid"],
        vm["metadata"]["uid"]
    );

    node.add_volume("vm", "extra");
    node.wait_condition("vm/vm", "RestartRequired", "True");
    node.put("vm/vm/restart", json!({})).unwrap();
    node.wait_status("vm", "ErrorPvcNotFound");
    assert_contains(
        &node
            .put("vm/vm/removevolume", json!({"name": "root"}))
            .unwrap_err(),
        "not hotpluggable",
    );
    node.put("vmi/vm/removevolume", json!({"name": "extra"}))
        .unwrap();
    assert_eq!(
        node.get("vm/vm")["spec"]["template"]["spec"]["volumes"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
}

#[test]
fn cluster_api_finds_what_it_reads() {
    let (_controller, node) = (Controller::start(&[]), Kubelet::new("tenant"));
    node.apply(CLUSTER_API_MACHINE);
    let pod = node.get(&format!("pod/{}", node.run("machine")));
    assert_eq!(
        pod["metadata"]["labels"]["cluster.x-k8s.io/role"],
        "control-plane"
    );
    let instance = node.wait_condition("vmi/machine", "Ready", "True");
    let interface = &instance["status"]["interfaces"][0];
    assert_eq!(
        [&interface["name"], &interface["ipAddress"]],
        ["default", POD_ADDRESS]
    );
    assert_eq!(
        condition(&instance, "LiveMigratable")["reason"],
        "InterfaceNotLiveMigratable"
    );
}

#[test]
fn streams_are_for_those_who_have_the_right() {
    let (_controller, node) = (Controller::start(&[]), Kubelet::new("streams"));
    node.add_users();
    node.apply(virtual_machine("vm", "Always"));
    node.new_pod("vm");
    // With this code, virtctl waits for the VM.
    assert_eq!(node.open("vmi/vm/console", "editor").err(), Some(400));
    node.run("vm");
    assert_eq!(node.open("vmi/vm/console", "viewer").err(), Some(403));

    let listener = TcpListener::bind((POD_ADDRESS, 0)).unwrap();
    let forward = format!(
        "vm/vm/portforward/{}/tcp",
        listener.local_addr().unwrap().port()
    );
    assert_eq!(node.open(&forward, "viewer").err(), Some(403));
    let mut stream = node.open(&forward, "editor").unwrap();
    let (mut guest, _) = listener.accept().unwrap();
    guest.write_all(b"hello").unwrap();
    stream.expect("hello");
    stream.send("and back");
    Stream::new(guest).expect("and back");

    // Only the API server may say who the caller is.
    let path = node.subresource("vm/vm/stop");
    let answer = shell(&format!(
        "curl -sk --noproxy '*' -X PUT -H 'X-Remote-User: editor' https://localhost{path}"
    ));
    assert_contains(&answer, "only the API server may call this");
}

#[test]
fn ansible_creates_starts_lists_and_stops_a_vm() {
    let (_controller, node) = (Controller::start(&[]), Kubelet::new("ansible"));
    let (mut ansible, _home) = node.spawn_ansible();
    node.remove(&node.run("ansible"));
    assert_eq!(ansible.exit_code(), 0);
    assert_eq!(
        node.get("vm/ansible")["status"]["printableStatus"],
        "Stopped"
    );
}
