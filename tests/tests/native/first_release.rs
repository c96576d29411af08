//! Files that the first release wrote. The expected values are what its guests printed.

use std::fs;

use husk_tests::*;

use crate::clones::SUM;

/// With the fixtures, and the guest and the base image that they name.
fn with_its_files() -> Husk {
    let husk = Husk::new();
    husk.run(&format!(
        "cp '{REPOSITORY}'/tests/fixtures/first-release/* .; cp $GUEST guest; yes | head -c 1M >base.raw"
    ));
    husk
}

#[test]
fn its_overlay_holds_the_same_data() {
    let husk = with_its_files();
    husk.run("zstd -d overlay.qcow2.zst");
    let disk = "--disk base.raw,overlay=overlay.qcow2";
    let mut run = husk.spawn(&format!("husk run --kernel guest --append do=shell {disk}"));
    assert_eq!(run.ask(SUM), "b84c254e57229c25");
}

#[test]
fn its_config_file_gives_the_same_machine() {
    let husk = with_its_files();
    let mut vmm = husk.spawn("husk-vmm --no-api --config-file config.json");
    for line in [
        "devices: mmio/Block mmio/Socket mmio/EntropySource mmio/MemoryBalloon",
        "block-info: sectors=2048 read-only=true serial=data",
        "memory: 100000-4000000",
    ] {
        vmm.stdout.expect(&format!("{line}\n"));
    }
}

#[test]
fn the_manifest_in_its_rendered_pod_gives_the_same_machine() {
    let husk = with_its_files();
    let text = fs::read_to_string(husk.path("pod.yaml")).unwrap();
    let pod: Value = serde_saphyr::from_str(&text).unwrap();
    let instance = pod["metadata"]["annotations"]["husk.io/instance"].as_str();
    fs::write(husk.path("instance.json"), instance.unwrap()).unwrap();
    husk.run("mkdir -p v/.kernel v/data; cp guest v/.kernel; cp base.raw v/data/disk.img");
    let mut run = husk.spawn("husk run instance.json --volumes v");
    assert_eq!(
        ["devices", "block-info:0", "block-info:1"].map(|it| run.ask(it)),
        [
            "pci/Block pci/Block pci/Socket pci/Console",
            "sectors=2048 read-only=false serial=A",
            "sectors=4096 read-only=false serial=disk1",
        ]
    );
    let socket = husk.path("run/web/api.sock");
    let machine = Api { socket }.get("/machine-config");
    assert_eq!(machine["uuid"], "e1262d90-7dc4-5979-bf1e-b6d7c6a62e87");
}
