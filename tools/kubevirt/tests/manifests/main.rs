//! Reads and renders whole manifests.

mod as_in_kubevirt;
mod instancetypes;

use std::fs;

use husk_kubevirt::{
    CloudInitData, Disk, MAX_SIZE, Manifest, RenderOptions, SeedKind, VmDefinition, VolumeSource,
    Volumes, stage,
};
use launcher::Binding;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

const INSTANCE: &str = include_str!("samples/instance.yaml");
const EXPORTED: &str = include_str!("samples/exported.yaml");
const EARLY: &str = include_str!("samples/early.yaml");

fn machines(text: impl AsRef<[u8]>) -> Vec<VmDefinition> {
    let manifest = Manifest::read(text.as_ref()).unwrap_or_else(|refusal| panic!("{refusal}"));
    manifest.machines().cloned().collect()
}

fn refusal(text: impl AsRef<[u8]>) -> String {
    Manifest::read(text.as_ref()).unwrap_err().to_string()
}

fn render_with(text: &str, options: &RenderOptions) -> Vec<Value> {
    let manifest = Manifest::read(text.as_bytes()).unwrap();
    serde_saphyr::from_multiple(&manifest.render(options).unwrap()).unwrap()
}

fn render(text: &str) -> Vec<Value> {
    render_with(text, &RenderOptions::default())
}

fn instance(spec: Value) -> String {
    json!({
        "apiVersion": "kubevirt.io/v1",
        "kind": "VirtualMachineInstance",
        "metadata": {"name": "vm"},
        "spec": spec,
    })
    .to_string()
}

/// A `VirtualMachine` with this `spec`, and this `spec` in its template.
fn virtual_machine(mut spec: Value, template: Value) -> String {
    spec["template"] = json!({"spec": template});
    let metadata = json!({"name": "vm"});
    json!({"apiVersion": "kubevirt.io/v1", "kind": "VirtualMachine", "metadata": metadata, "spec": spec})
        .to_string()
}

fn notes(text: &str) -> String {
    let manifest = Manifest::read(text.as_bytes()).unwrap_or_else(|refusal| panic!("{refusal}"));
    manifest
        .notes()
        .iter()
        .map(|note| format!("{note}\n"))
        .collect()
}

/// The machine that `husk run` finds inside a rendered pod.
fn machine_in(pod: &Value) -> VmDefinition {
    machine_in_namespace(pod, None)
}

fn machine_in_namespace(pod: &Value, namespace: Option<&str>) -> VmDefinition {
    let text = pod["metadata"]["annotations"]["husk.io/instance"]
        .as_str()
        .unwrap();
    let manifest = Manifest::read_to_run(text.as_bytes(), namespace).unwrap();
    manifest.machines().next().unwrap().clone()
}

fn source_of(disk: &Disk) -> VolumeSource {
    disk.volume.clone().unwrap().source
}

#[track_caller]
fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}

#[test]
fn an_instance_becomes_an_unprivileged_pod() {
    let pod = render(INSTANCE).remove(0);
    assert_eq!(pod["kind"], "Pod");
    assert_eq!(pod["metadata"]["labels"]["app"], "web");
    assert_eq!(pod["spec"]["securityContext"]["runAsUser"], 107);
    let vm = &pod["spec"]["containers"][0];
    assert_eq!(
        vm["resources"],
        json!({"requests": {"cpu": "200m", "memory": "1082Mi"}, "limits": {"husk.io/kvm": "1"}})
    );
    assert_eq!(
        vm["readinessProbe"]["exec"]["command"],
        json!([
            "/usr/bin/husk",
            "probe",
            "--timeout",
            "5",
            "--",
            "sh",
            "-c",
            "test -e \"$$(echo /run/done)\""
        ])
    );
    let copier = &pod["spec"]["initContainers"][1];
    assert_eq!(copier["image"], "example.org/disks/debian:12");
    assert_eq!(copier["command"][4], "/disk");

    let machine = machine_in(&pod);
    assert_eq!(machine, machines(INSTANCE)[0]);
    assert_eq!(machine.networks[0].binding, Binding::Bridge);
}

#[test]
fn image_volumes_need_no_init_container() {
    let options = RenderOptions {
        image_volumes: true,
        ..RenderOptions::default()
    };
    let spec = &render_with(INSTANCE, &options)[0]["spec"];
    assert!(spec["initContainers"].is_null());
    assert_eq!(
        spec["volumes"][3]["image"]["reference"],
        "example.org/disks/debian:12"
    );
}

#[test]
fn a_vm_can_have_254_vcpus_in_any_topology() {
    let with = |cpu: Value| {
        instance(json!({
            "domain": {
                "cpu": cpu,
                "devices": {"blockMultiQueue": true, "networkInterfaceMultiqueue": true},
            },
            "volumes": [{"name": "spare", "emptyDisk": {"capacity": "1Gi"}}],
        }))
    };
    let machine = machines(with(json!({"sockets": 2, "cores": 127}))).remove(0);
    assert_eq!(machine.config.vcpu_count, 254);
    assert_eq!(machine.disks[0].queues, Some(32));
    assert_eq!(machine.networks[0].queue_pairs, 32);

    let machine = machines(with(json!({"cores": 10, "threads": 4}))).remove(0);
    assert_eq!(
        (machine.config.vcpu_count, machine.config.threads()),
        (40, 4)
    );

    let refusal = refusal(with(json!({"sockets": 5, "cores": 17, "threads": 3})));
    assert!(
        refusal.contains("255 vCPUs, and the limit is 254"),
        "{refusal}"
    );
}

#[test]
fn an_exported_virtual_machine_is_read() {
    let machine = machines(EXPORTED).remove(0);
    let config = &machine.config;
    assert_eq!(
        (config.vcpu_count, config.sockets, config.smt),
        (4, Some(2), true)
    );
    assert_eq!(config.mem_size_mib, 954);
    assert_eq!(config.serial_number.as_deref(), Some("0042"));
    assert_eq!(
        (machine.hostname.as_str(), machine.devices.rng),
        ("primary", true)
    );

    let ids: Vec<&str> = machine
        .disks
        .iter()
        .map(|disk| disk.volume.as_ref().unwrap().name.as_str())
        .collect();
    assert_eq!(ids, ["root", "golden-copy", "settings", "swap", "seed"]);
    assert!(machine.disks[0].direct);
    assert!(!machine.disks[1].read_only);
    assert!(machine.disks[2].read_only);
    assert_eq!(
        source_of(&machine.disks[3]),
        VolumeSource::Empty { bytes: 2 << 30 }
    );
    let VolumeSource::CloudInit(seed) = source_of(&machine.disks[4]) else {
        panic!("the last disk is not the seed");
    };
    assert_eq!(seed.kind, SeedKind::ConfigDrive);
    assert_eq!(
        seed.user_data,
        Some(CloudInitData::Secret("db-boot".to_owned()))
    );
    assert_eq!(
        seed.network_data,
        Some(CloudInitData::Inline(b"{}\n".to_vec()))
    );

    // Guests keep this address, so it must never change for this UUID.
    let expected = [
        "masquerade,port=5432,queues=4,mac=02:18:01:27:49:90"
            .parse()
            .unwrap(),
        "bridge,interface=net1,mac=02:00:00:00:00:07,queues=4"
            .parse::<launcher::NetworkRequest>()
            .unwrap(),
    ];
    assert_eq!(machine.networks, expected);
}

#[test]
fn a_virtual_machine_becomes_a_stateful_set() {
    let objects = render(EXPORTED);
    let kinds: Vec<&str> = objects
        .iter()
        .filter_map(|object| object["kind"].as_str())
        .collect();
    assert_eq!(kinds, ["DataVolume", "StatefulSet", "Service"]);
    assert_eq!(objects[1]["metadata"]["namespace"], "shop");
    assert_eq!(objects[1]["spec"]["replicas"], 1);

    let pod = &objects[1]["spec"]["template"];
    assert_eq!(machine_in(pod), machines(EXPORTED)[0]);
    assert_eq!(pod["metadata"]["labels"]["app"], "db");
    assert_eq!(pod["spec"]["nodeSelector"], json!({"disk": "ssd"}));
    assert_eq!(pod["spec"]["terminationGracePeriodSeconds"], 130);
    let networks = pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"].as_str();
    assert_eq!(
        serde_json::from_str::<Value>(networks.unwrap()).unwrap(),
        json!([{"namespace": "infra", "name": "vlan7", "interface": "net1", "mac": "02:00:00:00:00:07"}])
    );
    let vm = &pod["spec"]["containers"][0];
    assert_eq!(
        vm["livenessProbe"]["exec"]["command"],
        json!([
            "/usr/bin/husk",
            "probe",
            "--timeout",
            "1",
            "--pass-if-paused",
            "--ping"
        ])
    );
    assert_eq!(
        vm["volumeDevices"],
        json!([{"name": "disk-0", "devicePath": "/volumes/root"}])
    );
    assert_eq!(vm["ports"][0]["name"], "sql");
    assert_eq!(
        vm["resources"]["limits"]["memory"],
        vm["resources"]["requests"]["memory"]
    );
}

#[test]
fn the_early_spellings_are_read() {
    let both = machines(EARLY);
    assert_eq!(both[0].config.mem_size_mib, 62);
    assert_eq!(both[0].volumes().next().unwrap().name, "image");
    assert_eq!(both[1].config.mem_size_mib, 512);
    assert_eq!(both[1].kernel.as_ref().unwrap().arguments, "console=ttyS0");
    assert!(both[1].networks.is_empty());
    let objects = render(EARLY);
    assert_eq!(objects[0]["kind"], "Pod");
    assert_eq!(objects[1]["spec"]["replicas"], 0);
}

#[test]
fn all_findings_come_at_once_with_line_and_path() {
    let text = INSTANCE
        .replace("cores: 2", "coers: 2")
        .replace("guest: 1Gi", "guest: 1GB")
        .replacen("bus: virtio", "bus: ide", 1);
    let lines = [
        "line 10: spec.domain.cpu.coers: is not a known field; did you mean cores?",
        "line 12: spec.domain.memory.guest: \"1GB\" is not a quantity in range, such as 512Mi, 2G or 500m",
        "line 18: spec.domain.devices.disks[0].disk.bus: \"ide\" is not supported: use virtio or scsi or sata or usb",
    ];
    assert_eq!(refusal(text), lines.join("\n"));
}

#[test]
fn what_cannot_be_honoured_is_refused_by_path() {
    for (domain, path) in [
        (
            json!({"devices": {"gpus": [{"name": "a"}]}}),
            "devices.gpus",
        ),
        (json!({"devices": {"tpm": {}}}), "devices.tpm"),
        (
            json!({"devices": {"disks": [{"name": "a"}]}}),
            "devices.disks[0]",
        ),
        (
            json!({"devices": {"interfaces": [{"name": "a"}]}}),
            "devices.interfaces[0]",
        ),
        (
            json!({"firmware": {"bootloader": {"efi": {}}}, "memory": {"guest": "64Mi"}}),
            "firmware.bootloader.efi",
        ),
        (json!({"firmware": {"uuid": "7"}}), "firmware.uuid"),
        (
            json!({"features": {"acpi": {"enabled": false}}}),
            "features.acpi",
        ),
        (json!({"cpu": {"sockets": 16, "cores": 16}}), "cpu"),
        (json!({"cpu": {"cores": "2"}}), "cpu.cores"),
        (json!({"machine": {"type": "pc"}}), "machine.type"),
        (json!({"memory": {"guest": "512m"}}), "memory.guest"),
        (json!({"memory": {"guest": "9Ei"}}), "memory.guest"),
        (
            json!({"resources": {"requests": {"memroy": "1Gi"}}}),
            "resources.requests.memroy",
        ),
    ] {
        let message = refusal(instance(json!({"domain": domain})));
        assert!(
            message.contains(&format!("spec.domain.{path}: ")),
            "{message}"
        );
    }
}

#[test]
fn what_works_differently_is_noted() {
    let text = EXPORTED.replace("Always", "RerunOnFailure");
    assert_contains(&notes(&text), "items[0].spec.runStrategy: ");
}

#[test]
fn the_encoding_of_the_file_changes_nothing() {
    let expected = machines(INSTANCE);
    let windows = format!("\u{feff}{}", INSTANCE.replace('\n', "\r\n"));
    assert_eq!(machines(&windows), expected);
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(machines(utf16), expected);
    let value: Value = serde_saphyr::from_str(INSTANCE).unwrap();
    assert_eq!(machines(format!("{value:#}").replace("  ", "\t")), expected);
    assert_eq!(machines(format!("---\n{INSTANCE}---\n")), expected);
}

#[test]
fn input_that_is_no_manifest_is_refused() {
    assert!(refusal("").contains("no VirtualMachineInstance"));
    assert!(refusal("just text").contains("must be a mapping"));
    assert!(refusal(vec![b' '; MAX_SIZE + 1]).contains("larger than"));
    assert!(refusal([0xc3u8, 0x28]).contains("UTF-8"));
    assert!(refusal(format!("{INSTANCE}kind: Pod\n")).contains("duplicate"));
    assert!(Manifest::read("[".repeat(100_000).as_bytes()).is_err());
}

#[test]
fn a_staged_disk_is_found_and_can_be_staged_again() {
    let folder = tempfile::tempdir().unwrap();
    let image = folder.path().join("disk");
    fs::create_dir(&image).unwrap();
    fs::write(image.join("debian.qcow2"), "content").unwrap();
    let volumes = Volumes(folder.path().join("volumes"));
    for _ in 0..2 {
        stage(&image, &volumes.0.join("root")).unwrap();
    }
    let VolumeSource::ContainerDisk(mut file) = source_of(&machines(INSTANCE)[0].disks[0]) else {
        panic!("the first disk is not a containerDisk");
    };
    file.path = image.to_str().unwrap().to_owned();
    let found = volumes.container_disk("root", &file).unwrap();
    assert_eq!(fs::read(found).unwrap(), b"content");

    fs::write(image.join("another"), "").unwrap();
    let error = stage(&image, &volumes.0).unwrap_err().to_string();
    assert!(error.contains("holds 2 files"), "{error}");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn user_data_reaches_the_pod_byte_for_byte(text in "(?s)[-:#'\"$\\\\ \n\t]{0,4}.{1,40}") {
        let volume = json!({"name": "seed", "cloudInitNoCloud": {"userData": text}});
        let pod = render(&instance(json!({"domain": {}, "volumes": [volume]}))).remove(0);
        let VolumeSource::CloudInit(seed) = source_of(&machine_in(&pod).disks[0]) else {
            panic!("the disk is not the seed");
        };
        prop_assert_eq!(seed.user_data, Some(CloudInitData::Inline(text.into_bytes())));
    }
}
