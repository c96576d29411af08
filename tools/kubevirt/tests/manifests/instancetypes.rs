//! Instancetypes and preferences, built in and from files.

use husk_kubevirt::{Firmware, Manifest, ReadOptions, Source};
use serde_json::{Value, json};

use crate::{assert_contains, machine_in, machines, refusal, render, virtual_machine};

fn choosing(instancetype: &str, preference: &str) -> Value {
    json!({"running": true, "instancetype": {"name": instancetype}, "preference": {"name": preference}})
}

fn source(name: &str, object: impl ToString, is_reference: bool) -> Source {
    Source {
        name: name.into(),
        bytes: object.to_string().into(),
        is_reference,
    }
}

#[test]
fn the_common_ones_are_built_in_and_reach_the_pod() {
    let text = virtual_machine(choosing("u1.large", "fedora"), json!({"domain": {}}));
    let machine = machine_in(&render(&text)[0]["spec"]["template"]);
    let config = &machine.config;
    assert_eq!(
        (config.vcpu_count, config.sockets, config.mem_size_mib),
        (2, Some(2), 8192)
    );
    let secure = Firmware::Uefi {
        secure_boot: true,
        persistent: false,
    };
    assert_eq!((machine.firmware, machine.devices.rng), (secure, true));
}

#[test]
fn the_template_wins_over_a_preference_and_clashes_with_an_instancetype() {
    let bios = json!({"domain": {"firmware": {"bootloader": {"bios": {}}}}});
    let machine = machines(virtual_machine(choosing("u1.small", "fedora"), bios)).remove(0);
    assert_eq!(machine.firmware, Firmware::Bios);

    for (choices, domain, words) in [
        (
            choosing("u1.small", "fedora"),
            json!({"cpu": {"cores": 2}}),
            "decides the template's domain.cpu.cores",
        ),
        (
            choosing("u1.nano", "fedora"),
            json!({}),
            "requires 2048Mi of memory, and the VM has 512Mi",
        ),
        (
            choosing("u1.huge", "linux"),
            json!({}),
            "is neither built in nor in the files",
        ),
        (
            choosing("rt1.large", "linux"),
            json!({}),
            "(it comes from the instancetype rt1.large)",
        ),
    ] {
        assert_contains(
            &refusal(virtual_machine(choices, json!({"domain": domain}))),
            words,
        );
    }
}

#[test]
fn they_can_be_in_other_files_and_be_inferred_from_a_claim() {
    let object = |kind: &str, spec: Value| {
        let version = "instancetype.kubevirt.io/v1beta1";
        json!({"apiVersion": version, "kind": kind, "metadata": {"name": "own"}, "spec": spec})
    };
    let size = json!({"cpu": {"guest": 6}, "memory": {"guest": "3Gi"}});
    let cores = json!({"cpu": {"preferredCPUTopology": "cores"}});
    let labels = json!({"instancetype.kubevirt.io/default-instancetype": "own"});
    let claim =
        json!({"kind": "PersistentVolumeClaim", "metadata": {"name": "root", "labels": labels}});
    let vm = virtual_machine(
        json!({
            "instancetype": {"inferFromVolume": "root"},
            "preference": {"name": "own", "kind": "virtualmachinepreference"},
        }),
        json!({"domain": {}, "volumes": [{"name": "root", "persistentVolumeClaim": {"claimName": "root"}}]}),
    );
    let sources = [
        source("vm.json", vm, false),
        source(
            "size.json",
            object("VirtualMachineClusterInstancetype", size),
            false,
        ),
        source(
            "shape.json",
            object("VirtualMachinePreference", cores),
            false,
        ),
        source("claim.json", claim, true),
    ];
    let manifest = Manifest::read_all(&sources, &ReadOptions::default()).unwrap();
    let config = &manifest.machines().next().unwrap().config;
    assert_eq!(
        (config.vcpu_count, config.sockets, config.mem_size_mib),
        (6, None, 3072)
    );
    // The cluster has no such kinds, and has the claim already.
    let rendered = manifest.render(&Default::default()).unwrap();
    assert_eq!(rendered.matches("\nkind: ").count(), 1, "{rendered}");

    let error = Manifest::read_all(&sources[..3], &ReadOptions::default()).unwrap_err();
    assert_contains(
        &error.to_string(),
        "vm.json: line 1: spec.instancetype.inferFromVolume: ",
    );
}
