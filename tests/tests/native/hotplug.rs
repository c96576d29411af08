//! Hotplug with the bare-metal guest, which looks at the bus when told to and never answers ACPI.

use std::fs;
use std::process::Command;

use husk_tests::*;

fn running_vm(transport: Transport, machine: Value) -> Vmm {
    let mut vmm = Launch::new(transport).spawn();
    vmm.api.patch("/machine-config", machine);
    vmm.write("root", &[0; 512]);
    vmm.add_drive("root", "root", json!({"is_root_device": true}));
    vmm.boot_guest("shell");
    assert_eq!(vmm.result("guest"), "ready");
    vmm
}

fn drive(id: &str, path: &str) -> Value {
    json!({"drive_id": id, "path_on_host": path, "is_root_device": false})
}

fn drive_ids(vmm: &Vmm) -> Vec<String> {
    let config = vmm.api.get("/vm/config");
    let drives = config["drives"].as_array().unwrap().iter();
    drives
        .map(|drive| drive["drive_id"].as_str().unwrap().into())
        .collect()
}

#[track_caller]
fn assert_refused(vmm: &Vmm, (method, path, body): (&str, &str, Value), kind: &str, words: &str) {
    let before = vmm.api.get("/vm/config");
    let response = vmm.api.request(method, path, body);
    assert_contains(&response.fault(), words);
    assert_eq!(response.json()["kind"], kind);
    assert_eq!(vmm.api.get("/vm/config"), before);
}

#[test]
fn a_guest_that_does_not_answer_keeps_its_drive_until_force_flushes_and_unlocks_it() {
    let mut vmm = running_vm(Transport::Pci, json!({}));
    let (mut events, image) = (vmm.api.events(), vmm.path("data"));
    run(Command::new("qemu-img")
        .args(["create", "-f", "qcow2"])
        .arg(&image)
        .arg("1M"));
    vmm.add_drive("data", "data", json!({"format": "qcow2"}));
    events.expect(r#""event":"device_added","device":"block:data""#);
    assert_eq!(vmm.process.ask("block-write:1:0:8:7"), "ok");
    let sum = vmm.process.ask("block-sum:1:0:8");

    let late = vmm
        .api
        .request("DELETE", "/drives/data", json!({"timeout_ms": 1}));
    assert_eq!(
        (late.status, &late.json()["kind"]),
        (409, &json!("timed_out"))
    );
    assert_eq!(vmm.process.ask("block-sum:1:0:8"), sum);

    let forced = vmm.api.request(
        "DELETE",
        "/drives/data",
        json!({"timeout_ms": 1, "force": true}),
    );
    assert_eq!(forced.status, 204);
    events.expect(r#""event":"device_removed","device":"block:data""#);
    assert_eq!(
        (drive_ids(&vmm), vmm.process.ask("devices")),
        (vec!["root".into()], "pci/Block".into())
    );
    // qemu-img refuses an image that is still locked.
    run(Command::new("qemu-img").arg("check").arg(&image));
    vmm.add_drive("again", "data", json!({"format": "qcow2"}));
    assert_eq!(vmm.process.ask("block-sum:1:0:8"), sum);
}

#[test]
fn requests_that_the_guest_never_answered_outlast_a_snapshot_and_end_at_a_reset() {
    let vmm = running_vm(Transport::Pci, json!({}));
    let [a, b, state, memory] = ["a", "b", "state", "memory"].map(|name| vmm.path(name));
    for (id, path) in [("a", &a), ("b", &b)] {
        fs::write(path, [0; 512]).unwrap();
        vmm.add_drive(id, path.to_str().unwrap(), json!({"is_read_only": true}));
    }
    assert_eq!(
        vmm.api
            .request("DELETE", "/drives/a", json!({"timeout_ms": 0}))
            .status,
        409
    );
    vmm.api.patch("/vm", json!({"state": "Paused"}));
    let mut snapshot = json!({"snapshot_path": state, "mem_file_path": memory});
    vmm.api.put("/snapshot/create", snapshot.clone());

    let mut restored = Vmm::spawn();
    restored.write("root", &[0; 512]);
    snapshot["resume_vm"] = true.into();
    restored.api.put("/snapshot/load", snapshot);
    assert_eq!(drive_ids(&restored), ["root", "a", "b"]);
    restored.api.action("Reset");
    assert_eq!(restored.result("guest"), "ready");
    assert_eq!(drive_ids(&restored), ["root", "b"]);
    assert_eq!(restored.process.ask("devices"), "pci/Block pci/Block");
}

#[test]
fn a_drive_grows_by_request_or_by_itself_and_never_shrinks() {
    let mut vmm = running_vm(Transport::Mmio, json!({}));
    let sectors = |vmm: &mut Vmm| vmm.process.ask("block-info:0");
    let update = |size: Value| json!({"drive_id": "root", "size_bytes": size});
    vmm.api.patch("/drives/root", update(json!(7 * 512)));
    assert_contains(&sectors(&mut vmm), "sectors=7 ");
    vmm.write("root", &[0; 9 * 512]);
    vmm.api.patch("/drives/root", update(Value::Null));
    assert_contains(&sectors(&mut vmm), "sectors=9 ");
    assert_refused(
        &vmm,
        ("PATCH", "/drives/root", update(json!(512))),
        "invalid",
        "shrink",
    );
}

#[test]
fn what_cannot_be_plugged_or_unplugged_is_refused_with_its_kind_and_changes_nothing() {
    let vmm = running_vm(Transport::Pci, json!({"max_device_count": 2}));
    for name in ["a", "b"] {
        vmm.write(name, &[0; 512]);
    }
    let put = |id: &str, path| ("PUT", format!("/drives/{id}"), drive(id, path));
    let refused = |(method, path, body): (&str, String, Value), kind, words| {
        assert_refused(&vmm, (method, &path, body), kind, words);
    };
    let delete = |id| ("DELETE", format!("/drives/{id}"), Value::Null);
    refused(put("a", "missing"), "not_found", "No such file");
    refused(put("a", "root"), "busy", "is using it");
    refused(put("root", "a"), "wrong_state", "remove it first");
    refused(delete("root"), "invalid", "root device");
    let (method, path, mut fixed) = put("a", "a");
    fixed["fixed"] = true.into();
    refused((method, path, fixed), "invalid", "fixed drive");
    refused(delete("a"), "not_found", "no device block:a");
    vmm.api.put("/drives/a", drive("a", "a"));
    refused(put("b", "b"), "invalid", "max_device_count");
    let more_vcpus = ("PATCH", "/machine-config".into(), json!({"vcpu_count": 2}));
    refused(more_vcpus, "wrong_state", "without max_vcpu_count");
    vmm.api.patch("/vm", json!({"state": "Paused"}));
    refused(delete("a"), "wrong_state", "resume it first");
    assert_eq!(
        vmm.api
            .request("DELETE", "/drives/a", json!({"force": true}))
            .status,
        204
    );

    let on_mmio = running_vm(Transport::Mmio, json!({}));
    assert_refused(
        &on_mmio,
        ("PUT", "/drives/a", drive("a", "a")),
        "wrong_state",
        "--enable-pci",
    );
}

#[test]
fn a_vm_can_have_254_vcpus_and_160_devices_and_be_saved() {
    let mut vmm = Launch::new(Transport::Pci).spawn();
    vmm.api.patch(
        "/machine-config",
        json!({"max_vcpu_count": 254, "max_device_count": 160}),
    );
    vmm.write("disk", &[0; 512]);
    let (disk, read_only) = (vmm.path("disk"), json!({"is_read_only": true}));
    vmm.boot_guest("spin");
    assert_eq!(vmm.result("guest"), "ready");
    for index in 0..160 {
        vmm.add_drive(
            &format!("d{index}"),
            disk.to_str().unwrap(),
            read_only.clone(),
        );
    }
    vmm.api.patch("/machine-config", json!({"vcpu_count": 254}));
    vmm.api.patch("/vm", json!({"state": "Paused"}));
    let snapshot = json!({"snapshot_path": vmm.path("state"), "mem_file_path": vmm.path("memory")});
    vmm.api.put("/snapshot/create", snapshot.clone());

    let restored = Vmm::spawn();
    restored.api.put("/snapshot/load", snapshot);
    assert_eq!(restored.api.get("/machine-config")["vcpu_count"], 254);
    assert_eq!(drive_ids(&restored).len(), 160);
    assert_eq!(restored.api.get("/health")["healthy"], true);
}
