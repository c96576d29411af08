//! Files past a limit, read under a cap on memory and on processor time.

use std::fs;

use husk_tests::*;

/// A program that passes either is killed, and so misses the status that its test expects.
const CAPPED: &str = "prlimit --as=1000000000 --cpu=20";

#[test]
fn a_config_file_past_a_limit_is_refused() {
    let husk = Husk::new();
    let machine = |vcpus: u32, mib: u64| {
        json!({"machine-config": {"vcpu_count": vcpus, "mem_size_mib": mib}}).to_string()
    };
    let drives = |count| {
        let drive = |id| json!({"drive_id": format!("d{id}"), "is_root_device": false, "is_read_only": true, "path_on_host": "disk"});
        let drives: Vec<_> = (0..count).map(drive).collect();
        json!({"boot-source": {"kernel_image_path": test_guest()}, "drives": drives}).to_string()
    };
    let ports: Vec<_> = (0..32)
        .map(|id| json!({"name": format!("p{id}")}))
        .collect();
    let cases = [
        (" ".repeat((16 << 20) + 1), "larger than 16 MiB"),
        (
            format!("{{\"a\":{}", "[".repeat(1 << 20)),
            "recursion limit",
        ),
        (machine(255, 128), "vcpu_count"),
        (machine(1, (4 << 20) + 1), "mem_size_mib"),
        (machine(1, u64::MAX), "mem_size_mib"),
        (json!({"console": {"ports": ports}}).to_string(), "31"),
        (drives(18), "at most 17 MMIO devices"),
        (drives(50_000), "at most 160 devices"),
    ];
    fs::write(husk.path("disk"), [0; 512]).unwrap();
    let start = format!("{CAPPED} husk-vmm --no-api --config-file");
    for (text, cause) in cases {
        fs::write(husk.path("vm.json"), text).unwrap();
        husk.assert_exits(&format!("{start} vm.json"), 152, cause);
    }
    husk.assert_exits(&format!("{start} /dev/zero"), 152, "larger than 16 MiB");
}

#[test]
fn a_manifest_past_a_limit_is_refused() {
    let husk = Husk::new();
    let doubling = |level| format!("a{}: &a{0} [*a{level}, *a{level}]\n", level + 1);
    let laughs = format!("a0: &a0 ha\n{}", (0..60).map(doubling).collect::<String>());
    let large_and_repeated = format!("a: &a {}\nb: [{}]", "x".repeat(4 << 20), "*a,".repeat(90));
    let cases = [
        (" ".repeat((8 << 20) + 1), "8 MiB"),
        ("[".repeat(1 << 20), "nested"),
        ("- ".repeat(1 << 20), "nested"),
        (format!("[{}]", "0,".repeat(2 << 20)), "values"),
        ("---\na: 1\n".repeat(100_000), "documents"),
        (laughs, "aliases"),
        (large_and_repeated, "aliases"),
    ];
    for (text, cause) in cases {
        fs::write(husk.path("vm.yaml"), text).unwrap();
        husk.assert_exits(&format!("{CAPPED} husk render vm.yaml"), 1, cause);
    }
    husk.assert_exits(&format!("{CAPPED} husk render /dev/zero"), 1, "8 MiB");
}
