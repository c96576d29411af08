//! What a VM has in KubeVirt without asking, and what must stay the same from pod to pod.

use husk_kubevirt::{MachineVersion, Manifest, RenderOptions, VolumeSource};
use serde_json::{Value, json};
use spec::{DriveBus, WatchdogAction};

use crate::{
    assert_contains, instance, machine_in, machine_in_namespace, machines, notes, refusal, render,
    render_with, source_of, virtual_machine,
};

fn masqueraded() -> Value {
    json!({
        "domain": {"devices": {"interfaces": [{"name": "default", "masquerade": {}}]}},
        "networks": [{"name": "default", "pod": {}}],
    })
}

fn on_a_claim() -> Value {
    json!({"domain": {}, "volumes": [{"name": "root", "persistentVolumeClaim": {"claimName": "root"}}]})
}

#[test]
fn the_uuid_and_the_mac_follow_from_namespace_and_name() {
    let pod = render(&instance(masqueraded())).remove(0);
    let identity = |namespace| {
        let machine = machine_in_namespace(&pod, Some(namespace));
        assert_eq!(machine.config.uuid.as_ref(), Some(&machine.instance_id));
        format!(
            "{} {}",
            machine.instance_id,
            machine.networks[0].mac.unwrap()
        )
    };
    // Guests keep these on their disks, so they must never change.
    assert_eq!(
        identity("one"),
        "292a9879-93ad-5404-a5d6-d5ee2a36519a 02:4c:ee:41:3d:89"
    );
    assert_eq!(
        identity("two"),
        "5e89e383-3a3f-5021-b287-504caf6aa798 02:9c:9d:6b:67:44"
    );
}

#[test]
fn a_pod_of_the_first_release_keeps_its_machine() {
    let released = r#"{"apiVersion":"kubevirt.io/v1","kind":"VirtualMachineInstance","metadata":{"name":"vm"},"spec":{"domain":{}}}"#;
    let manifest = Manifest::read_to_run(released.as_bytes(), Some("one")).unwrap();
    let old = manifest.machines().next().unwrap();
    assert_eq!(
        (old.version, old.instance_id.as_str()),
        (MachineVersion::V1, "vm")
    );
    assert_eq!((&old.config.uuid, old.networks[0].mac), (&None, None));
    assert!(!old.devices.display && old.devices.balloon.is_none());

    let annotated = released.replace(
        r#""vm""#,
        r#""vm","annotations":{"husk.io/machine-version":"1"}"#,
    );
    assert_eq!(
        machine_in_namespace(&render(&annotated)[0], Some("one")),
        *old
    );
    assert_contains(
        &notes(&instance(on_a_claim())),
        "husk.io/machine-version: \"1\"",
    );
}

#[test]
fn each_run_strategy_has_its_workload() {
    for (strategy, kind, replicas) in [
        ("Always", "StatefulSet", json!(1)),
        ("RerunOnFailure", "StatefulSet", json!(1)),
        ("Halted", "StatefulSet", json!(0)),
        // Applying it again must not undo `kubectl scale`.
        ("Manual", "StatefulSet", Value::Null),
        ("Once", "Pod", Value::Null),
    ] {
        let object = render(&virtual_machine(
            json!({"runStrategy": strategy}),
            masqueraded(),
        ))
        .remove(0);
        assert_eq!(
            (&object["kind"], &object["spec"]["replicas"]),
            (&json!(kind), &replicas)
        );
    }
}

#[test]
fn a_vm_with_a_subdomain_keeps_its_host_name_and_never_runs_twice() {
    let template = json!({"domain": {}, "hostname": "db", "subdomain": "vms"});
    let object = render(&virtual_machine(json!({"running": true}), template)).remove(0);
    let pod = &object["spec"]["template"]["spec"];
    assert_eq!(
        [&object["kind"], &pod["hostname"], &pod["subdomain"]],
        ["ReplicaSet", "db", "vms"]
    );
    let rules =
        &pod["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    assert_eq!(rules[0]["labelSelector"], object["spec"]["selector"]);
}

#[test]
fn any_name_that_kubernetes_allows_gives_valid_names_and_labels() {
    let long = format!("{}.example", "a".repeat(240));
    let names = ["web.example", "web-example", &long].map(|name| {
        let text = virtual_machine(json!({"running": true}), masqueraded());
        let object = render(&text.replace("\"vm\"", &format!("{name:?}"))).remove(0);
        let labels = object["spec"]["template"]["metadata"]["labels"]
            .as_object()
            .unwrap();
        assert!(
            labels
                .values()
                .all(|value| value.as_str().unwrap().len() <= 63)
        );
        object["metadata"]["name"].as_str().unwrap().to_owned()
    });
    assert!(
        names
            .iter()
            .all(|name| name.len() <= 52 && !name.contains('.'))
    );
    assert_ne!(names[0], names[1]);
}

#[test]
fn disks_are_on_the_nearest_bus_and_only_claims_bypass_the_page_cache() {
    let mut spec = on_a_claim();
    spec["domain"]["devices"] = json!({"disks": [
        {"name": "root", "disk": {"bus": "sata"}},
        {"name": "seed", "cdrom": {"bus": "sata"}},
        {"name": "spare"},
    ]});
    spec["volumes"].as_array_mut().unwrap().extend([
        json!({"name": "seed", "cloudInitNoCloud": {"userData": "password: example"}}),
        json!({"name": "spare", "emptyDisk": {"capacity": "1Gi"}}),
    ]);
    let text = instance(spec);
    let disks = machines(&text).remove(0).disks;
    assert_eq!(
        Vec::from_iter(
            disks
                .iter()
                .map(|disk| (disk.bus, disk.is_cdrom, disk.direct))
        ),
        [
            (DriveBus::Scsi, false, true),
            (DriveBus::Scsi, true, false),
            (DriveBus::Virtio, false, false)
        ]
    );
    for note in [
        "disks[0].disk.bus: the disk is on virtio-scsi",
        "disks[2]: has no bus",
        "claimName: the claim's volume mode cannot be known",
        "userData: cloud-init will ignore it",
    ] {
        assert_contains(&notes(&text), note);
    }
}

#[test]
fn a_pod_is_told_what_is_known_of_its_claims() {
    let spec = json!({"volumeMode": "Block", "resources": {"requests": {"storage": "1Gi"}}});
    let claim = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "root"}, "spec": spec});
    let pod = render(&format!("{}\n---\n{claim}", instance(on_a_claim()))).remove(0);
    assert_eq!(
        pod["spec"]["containers"][0]["volumeDevices"][0]["devicePath"],
        "/volumes/root"
    );
    let VolumeSource::Claim { claim, .. } = source_of(&machine_in(&pod).disks[0]) else {
        panic!("the disk is not a claim");
    };
    assert_eq!((claim.is_block, claim.bytes), (Some(true), Some(1 << 30)));
}

#[test]
fn dedicated_cpus_and_huge_pages_make_a_guaranteed_pod() {
    let pod = render(&instance(json!({
        "domain": {
            "cpu": {"cores": 2, "dedicatedCpuPlacement": true, "isolateEmulatorThread": true},
            "memory": {"guest": "1Gi", "hugepages": {"pageSize": "2Mi"}},
        },
        "volumes": [{"name": "root", "containerDisk": {"image": "disk"}}],
    })))
    .remove(0);
    let (vm, inits) = (
        &pod["spec"]["containers"][0],
        pod["spec"]["initContainers"].as_array(),
    );
    for container in inits.unwrap().iter().chain([vm]) {
        for key in ["cpu", "memory"] {
            let [request, limit] =
                ["requests", "limits"].map(|list| &container["resources"][list][key]);
            assert!(request.is_string() && request == limit, "{container}");
        }
    }
    let limits = &vm["resources"]["limits"];
    assert_eq!(
        [&limits["cpu"], &limits["hugepages-2Mi"], &limits["memory"]],
        ["3", "1024Mi", "58Mi"]
    );
}

#[test]
fn the_devices_and_the_room_to_grow_are_those_asked_for() {
    let machine = machines(instance(json!({"domain": {
        "cpu": {"sockets": 1, "cores": 2, "maxSockets": 4},
        "memory": {"guest": "1Gi", "maxGuest": "4Gi"},
        "devices": {
            "inputs": [{"name": "pointer", "type": "tablet", "bus": "virtio"}],
            "watchdog": {"name": "dog", "i6300esb": {"action": "poweroff"}},
            "logSerialConsole": false,
        },
    }})))
    .remove(0);
    let (config, devices) = (&machine.config, machine.devices);
    assert_eq!(
        (
            config.vcpu_count,
            config.max_vcpu_count,
            machine.max_memory_mib
        ),
        (2, Some(8), Some(4096))
    );
    assert!(devices.display && devices.tablet && !devices.logs_console);
    assert!(devices.balloon.unwrap().free_page_reporting);
    assert_eq!(devices.watchdog, Some(WatchdogAction::PowerOff));
}

#[test]
fn the_pod_has_what_services_istio_multus_and_velero_look_for() {
    let mut spec = masqueraded();
    spec["domain"]["devices"]["interfaces"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "lan", "bridge": {}}));
    spec["networks"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "lan", "multus": {"networkName": "lan"}}));
    let attachment = json!({
        "apiVersion": "k8s.cni.cncf.io/v1",
        "kind": "NetworkAttachmentDefinition",
        "metadata": {"name": "lan", "annotations": {"k8s.v1.cni.cncf.io/resourceName": "example.org/br0"}},
    });
    let options = RenderOptions {
        any_user: true,
        ..RenderOptions::default()
    };
    let pod = render_with(&format!("{}\n---\n{attachment}", instance(spec)), &options).remove(0);
    let (metadata, vm) = (&pod["metadata"], &pod["spec"]["containers"][0]);
    assert_eq!(metadata["labels"]["vmi.kubevirt.io/id"], "vm");
    assert_eq!(
        metadata["annotations"]["istio.io/reroute-virtual-interfaces"],
        "husk-tap0"
    );
    assert_contains(
        metadata["annotations"]["pre.hook.backup.velero.io/command"]
            .as_str()
            .unwrap(),
        "freeze",
    );
    assert_eq!(vm["resources"]["limits"]["example.org/br0"], "1");
    assert_eq!(vm["readinessProbe"]["exec"]["command"][2], "--running");
    assert!(pod["spec"]["securityContext"]["runAsUser"].is_null());
}

#[test]
fn keys_for_the_seed_need_a_seed() {
    let key =
        json!({"source": {"secret": {"secretName": "keys"}}, "propagationMethod": {"noCloud": {}}});
    let text = instance(json!({"domain": {}, "accessCredentials": [{"sshPublicKey": key}]}));
    assert_contains(&refusal(text), "needs a cloudInitNoCloud volume");
}
