//! The calls that reach into a pod, and migration, with real VMs.

use husk_tests::*;

use super::kubelet::Kubelet;
use super::runtime::Runtime;
use crate::kubevirt_api::{condition, virtual_machine};

const SUM: &str = "block-sum:0:0:2048\n";

/// The bare-metal guest, with one disk.
fn guest() -> Value {
    let mut vm = virtual_machine("vm", "Manual");
    let kernel = json!({"image": "guest", "kernelPath": "/vmlinux"});
    vm["spec"]["template"]["spec"] = json!({
        "evictionStrategy": "LiveMigrate",
        "domain": {
            "memory": {"guest": "64Mi"},
            "firmware": {"kernelBoot": {"kernelArgs": "do=shell ecam=0xc0000000", "container": kernel}},
            "devices": {"autoattachPodInterface": false},
        },
        "volumes": [{"name": "disk", "emptyDisk": {"capacity": "1Mi"}}],
    });
    vm
}

#[test]
fn a_guest_is_reached_paused_and_moved_even_if_the_controller_dies() {
    let (controller, node) = (Controller::start(&[]), Kubelet::new("guests"));
    let runtime = Runtime::start(&node);
    node.add_users();
    node.apply(guest());
    let call = |action: &str| node.put(&format!("vmi/vm/{action}"), json!({}));
    node.put("vm/vm/start", json!({"paused": true})).unwrap();
    let (first_pod, mut first) = runtime.run(&node, "vm");
    node.wait_status("vm", "Paused");
    assert_eq!(first.stdout.text(), "");
    call("unpause").unwrap();
    first.stdout.expect("guest: ready");
    node.wait_status("vm", "Running");

    let mut console = node.open("vmi/vm/console", "editor").unwrap();
    console.send("block-write:0:100:300:7\n");
    console.expect("block-write: ok");
    console.send(SUM);
    let sum = first.stdout.line_after("block-sum: ");
    let mut screen = node.open("vmi/vm/vnc", "editor").unwrap();
    screen.expect("RFB 003");
    screen.close();
    assert_contains(&call("unpause").unwrap_err(), "VMI is not paused");
    call("pause").unwrap();
    assert_contains(&call("pause").unwrap_err(), "VMI is already paused");
    node.wait_status("vm", "Paused");
    call("unpause").unwrap();
    node.wait_status("vm", "Running");

    node.evict(&first_pod, "").unwrap_err();
    let (second_pod, mut second) = runtime.run(&node, "vm");
    assert_eq!(first.exit_code(), 0);
    node.end(&first_pod, 0);
    node.wait_event("vm", "the VM has moved");
    node.wait(&format!("pod/{first_pod}"), "", Value::Null);
    assert!(node.get("vmi/vm")["status"]["evacuationNodeName"].is_null());

    // The controller dies when the guest has left, and it has not yet heard of that.
    node.put("vm/vm/migrate", json!({})).unwrap();
    let (third_pod, mut third) = runtime.run(&node, "vm");
    assert_eq!(second.exit_code(), 0);
    drop(controller);
    node.end(&second_pod, 0);
    let _controller = Controller::start(&[]);
    let phases = || node.kubectl("get vmim -o jsonpath={..status.phase}");
    wait_until("both migrations to succeed", || {
        phases() == "Succeeded Succeeded"
    });
    node.wait_status("vm", "Running");
    let mut console = node.open("vmi/vm/console", "editor").unwrap();
    console.send(SUM);
    console.expect(&sum);
    assert!(!third.stdout.text().contains("guest: ready"));

    call("reset").unwrap();
    third.stdout.expect("guest: ready");
    node.end(&third_pod, 0);
    node.wait_status("vm", "Stopped");
}

#[test]
fn volumes_come_and_go_while_the_guest_runs() {
    let (_controller, node) = (Controller::start(&[]), Kubelet::new("hotplug"));
    let runtime = Runtime::start(&node);
    for name in ["first", "second", "third"] {
        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "2Mi"}}});
        node.apply(json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}));
    }
    node.apply(guest());
    node.put("vm/vm/start", json!({})).unwrap();
    let (mut pod, mut guest) = runtime.run(&node, "vm");
    guest.stdout.expect("guest: ready");
    node.wait_status("vm", "Running");
    let wait_for_volumes = |names: &[&str]| {
        let ready = |name| json!({"name": name, "phase": "Ready", "hotplugVolume": {}});
        let all = Value::from_iter(names.iter().map(ready));
        node.wait("vmi/vm", "/status/volumeStatus", all)
    };
    let mut move_to_next_pod = || {
        let (next_pod, next) = runtime.run(&node, "vm");
        assert_eq!(std::mem::replace(&mut guest, next).exit_code(), 0);
        node.end(&std::mem::replace(&mut pod, next_pod), 0);
    };

    node.add_volume("vm", "first");
    move_to_next_pod();
    node.wait_condition("vmi/vm", "LiveMigratable", "False");
    node.add_volume("vm", "second");
    // Only this node can mount the first claim.
    let affinity = node.new_pod("vm")["spec"]["affinity"].to_string();
    assert_contains(&affinity, r#""values":["hotplug"]"#);
    move_to_next_pod();
    wait_for_volumes(&["first", "second"]);
    node.put("vm/vm/removevolume", json!({"name": "first"}))
        .unwrap();
    // This guest knows no ACPI, but a reset counts as its answer once it has been asked.
    wait_until("the guest to give the disk up", || {
        node.put("vmi/vm/reset", json!({})).unwrap();
        node.get("vmi/vm")["status"]["volumeStatus"][1].is_null()
    });
    wait_for_volumes(&["second"]);

    // A pod that never takes the guest leaves it as it was.
    node.add_volume("vm", "third");
    node.new_pod("vm");
    node.kubectl("delete vmim --all");
    node.wait_until("vm/vm", "given up", |vm| {
        let why = condition(vm, "RestartRequired")["message"].to_string();
        why.contains("it was cancelled")
    });
    wait_for_volumes(&["second"]);
    guest.send("block-info:1\n");
    assert_eq!(
        guest.stdout.line_after("block-info: "),
        "sectors=4096 read-only=false serial=second"
    );
}

#[test]
fn sockets_and_memory_are_plugged_in_once_the_pod_has_room_for_them() {
    let (_controller, node) = (Controller::start(&[]), Kubelet::new("resize"));
    let runtime = Runtime::start(&node);
    let mut vm = guest();
    vm["spec"]["template"]["spec"]["domain"]["memory"]["maxGuest"] = json!("192Mi");
    node.apply(vm);
    node.put("vm/vm/start", json!({})).unwrap();
    let (pod, mut guest) = runtime.run(&node, "vm");
    guest.stdout.expect("guest: ready");
    node.wait_status("vm", "Running");
    let change = |domain: Value| {
        let template = json!({"spec": {"domain": domain}});
        node.patch("vm/vm", json!({"spec": {"template": template}}));
    };
    let wait_until_settled = |kind| {
        node.wait_until("vmi/vm", "settled", |it| condition(it, kind).is_null());
    };
    let vcpus = || runtime.ask_vmm(&pod, "/machine-config")["vcpu_count"].clone();
    let asked_mib = || runtime.ask_vmm(&pod, "/hotplug/memory")["requested_size_mib"].clone();

    change(json!({"cpu": {"sockets": 2}}));
    node.wait_condition("vmi/vm", "HotVCPUChange", "True");
    assert_eq!(vcpus(), 1);
    node.grant(&pod, "cpu", "200m");
    wait_until_settled("HotVCPUChange");
    assert_eq!(vcpus(), 2);

    // This guest has no driver for the memory, so the change lasts until it is taken back.
    change(json!({"memory": {"guest": "128Mi"}}));
    node.grant(&pod, "memory", "181Mi");
    wait_until("the guest to be asked", || asked_mib() == 64);
    change(json!({"memory": {"guest": "64Mi"}}));
    node.grant(&pod, "memory", "117Mi");
    wait_until_settled("HotMemoryChange");
    assert_eq!(asked_mib(), 0);
    assert!(condition(&node.get("vm/vm"), "RestartRequired").is_null());

    change(json!({"cpu": {"sockets": 5}}));
    node.wait_condition("vm/vm", "RestartRequired", "True");
    assert_eq!(node.get("vmi/vm")["spec"]["domain"]["cpu"]["sockets"], 2);
}
