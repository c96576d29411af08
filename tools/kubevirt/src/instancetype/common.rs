//! The instancetypes and preferences that every KubeVirt cluster has, apart from those for Windows
//! and for other architectures.

use serde_json::{Value, json};

/// Each size, with its vCPUs, and its memory in MiB in the general-purpose series.
const SIZES: [(&str, u64, u64); 10] = [
    ("nano", 1, 512),
    ("micro", 1, 1 << 10),
    ("small", 1, 2 << 10),
    ("medium", 1, 4 << 10),
    ("2xmedium", 2, 4 << 10),
    ("large", 2, 8 << 10),
    ("xlarge", 4, 16 << 10),
    ("2xlarge", 8, 32 << 10),
    ("4xlarge", 16, 64 << 10),
    ("8xlarge", 32, 128 << 10),
];

/// The `spec` of an instancetype such as `u1.medium`.
pub fn instancetype(name: &str) -> Option<Value> {
    let (series, size) = name.split_once('.')?;
    let (size, page) = match size.strip_suffix("1gi") {
        Some(size) if matches!(series, "cx1" | "m1") => (size, "1Gi"),
        _ if matches!(series, "n1" | "rt1") => (size, "1Gi"),
        _ => (size, "2Mi"),
    };
    let (_, vcpus, mib) = SIZES.into_iter().find(|(name, ..)| *name == size)?;
    let (is_medium, is_large) = (size == "medium", size.ends_with("large"));
    let (vcpus, mib) = match series {
        "u1" | "d1" => (vcpus, mib),
        "o1" if size != "2xmedium" => (vcpus, mib),
        "rt1" if size != "2xmedium" && size != "nano" => (vcpus, mib),
        "cx1" if is_medium || is_large => (vcpus, mib / 2),
        "m1" if is_large => (vcpus, mib * 2),
        "n1" if is_medium || is_large => ((vcpus * 2).max(4), mib),
        _ => return None,
    };
    let mut spec = json!({"cpu": {"guest": vcpus}, "memory": {"guest": format!("{mib}Mi")}});
    let is = |these: &[&str]| these.contains(&series);
    if is(&["o1"]) {
        spec["memory"]["overcommitPercent"] = json!(50);
    }
    if is(&["cx1", "m1", "n1", "rt1"]) {
        spec["memory"]["hugepages"] = json!({"pageSize": page});
    }
    if is(&["cx1", "d1", "n1", "rt1"]) {
        spec["cpu"]["dedicatedCPUPlacement"] = json!(true);
        spec["cpu"]["isolateEmulatorThread"] = json!(true);
    }
    if is(&["cx1", "rt1"]) {
        spec["cpu"]["numa"] = json!({"guestMappingPassthrough": {}});
    }
    if is(&["rt1"]) {
        spec["cpu"]["realtime"] = json!({});
    }
    if is(&["n1", "rt1"]) {
        for what in ["cpu-load-balancing", "cpu-quota", "irq-load-balancing"] {
            spec["annotations"][format!("{what}.crio.io")] = json!("disable");
        }
    }
    Some(spec)
}

/// The `spec` of a preference such as `fedora` or `rhel.9.desktop`.
pub fn preference(name: &str) -> Option<Value> {
    if name == "legacy" {
        return Some(json!({
            "annotations": {"vm.kubevirt.io/os": "legacy"},
            "devices": {"preferredDiskBus": "sata", "preferredInterfaceModel": "e1000"},
        }));
    }
    let (system, variant) = name.rsplit_once('.').unwrap_or((name, ""));
    let variants: &[&str] = match system {
        "centos.stream9" | "rhel.8" => &["desktop", "dpdk"],
        "centos.stream10" | "rhel.7" => &["desktop"],
        "rhel.9" => &["desktop", "dpdk", "realtime"],
        "linux" => &["virtiotransitional"],
        _ => &[],
    };
    if !variants.contains(&variant) {
        return system_preference(name);
    }
    let mut spec = system_preference(system)?;
    let mut prefer = |key: &str, value: Value| spec["devices"][format!("preferred{key}")] = value;
    match variant {
        "desktop" => {
            prefer("AutoattachInputDevice", json!(true));
            prefer("InputBus", json!("virtio"));
        }
        "virtiotransitional" => prefer("UseVirtioTransitional", json!(true)),
        _ => {
            prefer("NetworkInterfaceMultiQueue", json!(true));
            let (ratio, vcpus) = if variant == "dpdk" { (4, 8) } else { (2, 4) };
            if variant == "realtime" {
                prefer("AutoattachGraphicsDevice", json!(false));
                prefer("AutoattachMemBalloon", json!(false));
                spec["requirements"]["memory"]["guest"] = json!("4Gi");
            }
            spec["requirements"]["cpu"]["guest"] = json!(vcpus);
            spec["cpu"] = json!({
                "preferredCPUTopology": "spread",
                "spreadOptions": {"across": "SocketsCoresThreads", "ratio": ratio},
            });
        }
    }
    Some(spec)
}

fn system_preference(name: &str) -> Option<Value> {
    // The least vCPUs and MiB; and for a system that boots by UEFI, whether it has Secure Boot.
    let (vcpus, mib, secure_boot) = match name {
        "linux" => (0, 0, None),
        "linux.efi" => (0, 0, Some(false)),
        "cirros" => (1, 256, None),
        "alpine" => (1, 512, None),
        "debian" => (1, 512, Some(false)),
        "rhel.7" => (1, 1024, None),
        "centos.stream9" | "centos.stream10" | "rhel.8" => (1, 1536, None),
        "rhel.9" | "rhel.10" => (1, 1536, Some(true)),
        "opensuse.leap" | "opensuse.tumbleweed" | "sles" | "ubuntu" => (1, 2048, None),
        "fedora" => (1, 2048, Some(true)),
        "oraclelinux" => (2, 4096, Some(false)),
        _ => return None,
    };
    Some(json!({
        "annotations": {"vm.kubevirt.io/os": "linux"},
        "devices": {"preferredDiskBus": "virtio", "preferredRng": {}},
        "firmware": {"preferredEfi": secure_boot.map(|on| json!({"secureBoot": on}))},
        "requirements": {"cpu": {"guest": vcpus}, "memory": {"guest": format!("{mib}Mi")}},
    }))
}
