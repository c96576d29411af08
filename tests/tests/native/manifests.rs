//! KubeVirt's manifests, as `husk run` and `husk render` take them.

use husk_tests::*;

use crate::run_disks::{INFO, guest, with_images};

#[test]
fn a_manifest_runs_with_its_volumes_and_renders_as_a_pod() {
    let husk = with_images();
    husk.run(
        "mkdir -p v/.kernel v/root/disk v/data v/settings; cp $GUEST v/.kernel/guest
         cp base.img v/root/disk/any.raw; cp base.img v/data/disk.img; echo on >v/settings/mode",
    );
    let manifest = "\
apiVersion: kubevirt.io/v1
kind: VirtualMachineInstance
metadata: {name: web}
spec:
  domain:
    memory: {guest: 100M}
    firmware:
      kernelBoot: {kernelArgs: do=shell ecam=0xc0000000, container: {image: kernel, kernelPath: /guest}}
    devices:
      autoattachPodInterface: false
      disks:
        - {name: root, serial: first}
        - {name: data, serial: second, disk: {readonly: true}}
  volumes:
    - {name: root, containerDisk: {image: disk}}
    - {name: data, persistentVolumeClaim: {claimName: data}}
    - {name: spare, emptyDisk: {capacity: 2Mi}}
    - {name: settings, configMap: {name: settings}}
    - {name: seed, cloudInitNoCloud: {userData: '#cloud-config'}}
";
    std::fs::write(husk.path("vm.yaml"), manifest).unwrap();
    let seen = guest(
        &husk,
        "vm.yaml --volumes v",
        &[INFO, "block-info:1", "block-info:2", "memory", "devices"],
    );
    assert_eq!(seen[0], "sectors=2048 read-only=false serial=first");
    // A claim is raw, whatever it holds.
    let sectors = std::fs::metadata(husk.path("base.img")).unwrap().len() / 512;
    assert_eq!(
        seen[1],
        format!("sectors={sectors} read-only=true serial=second")
    );
    assert_contains(&seen[2], "sectors=4096 ");
    assert_contains(&seen[3], "-6000000");
    assert_eq!(seen[4].matches("Block").count(), 5);

    husk.assert_exits("husk run vm.yaml --volumes nowhere", 125, "nowhere");
    assert_contains(&husk.run("husk render - <vm.yaml"), "kind: 'Pod'");
    husk.assert_exits(
        "sed s/serial/serail/ vm.yaml | husk render -",
        1,
        "disks[1].serail",
    );
}

#[test]
fn a_manifest_can_ask_for_many_vcpus_threads_and_disks() {
    let husk = Husk::new();
    husk.run("mkdir -p v/.kernel; cp $GUEST v/.kernel/guest");
    let volume = |index| json!({"name": format!("d{index}"), "emptyDisk": {"capacity": "1Mi"}});
    let kernel = json!({"image": "kernel", "kernelPath": "/guest"});
    let manifest = json!({
        "apiVersion": "kubevirt.io/v1",
        "kind": "VirtualMachineInstance",
        "metadata": {"name": "large"},
        "spec": {
            "domain": {
                "cpu": {"cores": 10, "threads": 4},
                "firmware": {"kernelBoot": {"kernelArgs": "do=shell", "container": kernel}},
                "devices": {"autoattachPodInterface": false},
            },
            "volumes": (0..150).map(volume).collect::<Vec<_>>(),
        },
    });
    std::fs::write(husk.path("vm.yaml"), manifest.to_string()).unwrap();
    let mut run = husk.spawn("husk run vm.yaml --volumes v");
    run.send("memory\n");
    run.stdout.line_after("memory: ");

    let socket = husk.path("run/large/api.sock");
    let config = Api { socket }.get("/vm/config");
    assert_eq!(config["machine-config"]["vcpu_count"], 40);
    assert_eq!(config["machine-config"]["threads_per_core"], 4);
    assert_eq!(config["drives"].as_array().unwrap().len(), 150);
}

/// Writes `vm.json`: the bare-metal guest with these parts in its `domain`, on the claim `data`.
fn write_manifest(husk: &Husk, mut domain: Value, claim: Value) {
    husk.run("mkdir -p v/.kernel v/data; cp $GUEST v/.kernel/guest");
    let kernel = json!({"image": "kernel", "kernelPath": "/guest"});
    let arguments = "do=shell ecam=0xc0000000";
    domain["firmware"] = json!({"kernelBoot": {"kernelArgs": arguments, "container": kernel}});
    domain["devices"] = json!({"autoattachPodInterface": false, "autoattachGraphicsDevice": false});
    let annotations = json!({"husk.io/claims": json!({"data": claim}).to_string()});
    let manifest = json!({
        "apiVersion": "kubevirt.io/v1",
        "kind": "VirtualMachineInstance",
        "metadata": {"name": "vm", "annotations": annotations},
        "spec": {
            "domain": domain,
            "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
        },
    });
    std::fs::write(husk.path("vm.json"), manifest.to_string()).unwrap();
}

#[test]
fn a_claim_gets_a_disk_that_grows_with_it_unless_it_is_being_imported() {
    let husk = Husk::new();
    write_manifest(&husk, json!({}), json!({"isImported": true}));
    husk.assert_exits("husk run vm.json --volumes v", 125, "CDI has not finished");
    assert_eq!(husk.run("ls v/data"), "");

    husk.run("echo kept | dd of=kept bs=512 conv=sync status=none");
    // A disk never shrinks, whatever is said of its claim.
    for (claim_mib, disk_mib) in [(2, 2), (4, 4), (1, 4)] {
        write_manifest(&husk, json!({}), json!({"bytes": claim_mib << 20}));
        let seen = guest(&husk, "vm.json --volumes v", &[INFO]);
        assert_contains(&seen[0], &format!("sectors={} ", disk_mib << 11));
        husk.run(match claim_mib {
            2 => "dd if=kept of=v/data/disk.img conv=notrunc status=none",
            _ => "cmp -n 512 kept v/data/disk.img",
        });
    }
}

#[test]
fn a_manifests_vm_is_pinned_measured_and_told_of_fields() {
    let husk = Husk::new();
    let domain = json!({"cpu": {"cores": 1, "dedicatedCpuPlacement": true}});
    write_manifest(&husk, domain, json!({"bytes": 1 << 20}));
    let mut run = husk.spawn("husk run vm.json --volumes v");
    assert_eq!(run.ask("block-write:0:0:8:7"), "ok");

    let vmm = crate::saving::vmm_of(&husk, "vm").0;
    let allowed = shell(&format!(
        "cd /proc/{vmm}/task; sed -n 's/^Cpus_allowed_list:.//p' $(dirname $(grep -lx vcpu0 */comm))/status"
    ));
    assert!(allowed.parse::<u32>().is_ok(), "vcpu0 may run on {allowed}");
    assert_contains(
        &husk.run("husk metrics"),
        r#"husk_disk_bytes_total{vm="vm",disk="disk0",operation="write"} 4096"#,
    );
    husk.assert_exits("husk resize --cpus 2", 1, "domain.cpu.maxSockets");
    husk.run("husk probe --running; husk freeze --if-possible; husk pause");
    husk.assert_exits("husk probe --running", 3, "paused");
}

#[test]
fn a_manifest_starts_paused_and_a_later_one_has_a_volume_to_attach() {
    let husk = Husk::new();
    write_manifest(&husk, json!({}), json!({"bytes": 1 << 20}));
    husk.run(
        r#"jq '.spec.startStrategy = "Paused" | del(.spec.volumes)' vm.json >paused.json
           jq '.spec.volumes[0].persistentVolumeClaim.hotpluggable = true' vm.json >later.json"#,
    );
    let mut run = husk.spawn("husk run paused.json --volumes v");
    wait_until("the pause", || husk.run("husk list").contains("paused"));
    assert_eq!(run.stdout.text(), "");
    husk.run("husk resume");
    run.stdout.expect("guest: ready");

    let attach = "husk attach --volumes v --volume data --manifest";
    husk.assert_exits(&format!("{attach} vm.json"), 1, "no hotpluggable volume");
    assert_eq!(husk.run(&format!("{attach} - <later.json")), "volume-data");
    assert_contains(&run.ask(INFO), "sectors=2048 ");
    husk.assert_exits(&format!("{attach} later.json"), 1, "volume-data already");
}

#[test]
fn several_files_and_folders_are_rendered_together() {
    let husk = Husk::new();
    write_manifest(&husk, json!({}), json!({}));
    husk.run("mkdir all; sed 's/\"vm\"/\"other\"/' vm.json >all/other.yml; echo text >all/README");
    assert_eq!(
        husk.run("husk render vm.json all")
            .matches("kind: 'Pod'")
            .count(),
        2
    );
    husk.run("sed -i s/kernelArgs/kernelArg/ all/other.yml");
    husk.assert_exits("husk render vm.json all", 1, "all/other.yml: line 1: ");
}
