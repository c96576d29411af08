//! Each mistake in a configuration is blamed on its field.

use serde_json::{Value, json};

use super::*;

fn verdict(config: &Value) -> Verdict {
    parse::<VmConfig>(config.to_string().as_bytes())
        .unwrap()
        .validate()
}

#[test]
fn each_mistake_is_blamed_on_its_field() {
    let machine = |field: &str, value: Value| {
        let mut config = json!({"machine-config": {"vcpu_count": 3, "mem_size_mib": 65}});
        config["machine-config"][field] = value;
        config
    };
    let root = |id| json!({"drive_id": id, "is_root_device": true, "path_on_host": "a"});
    let with = |mut config: Value, field: &str, value: Value| {
        config["drives"][0][field] = value;
        config
    };
    let drive = |field, value| with(json!({"drives": [root("a")]}), field, value);
    let scsi = |field, value| with(drive("bus", json!("scsi")), field, value);
    let cdrom = |field, value| with(drive("cdrom", json!(true)), field, value);
    let cases = [
        (
            machine("vcpu_count", json!(255)),
            "machine-config.vcpu_count",
        ),
        (
            machine("max_vcpu_count", json!(2)),
            "machine-config.vcpu_count",
        ),
        (
            machine("threads_per_core", json!(2)),
            "machine-config.threads_per_core",
        ),
        (
            machine("threads_per_core", json!(0)),
            "machine-config.threads_per_core",
        ),
        (
            machine("max_device_count", json!(161)),
            "machine-config.max_device_count",
        ),
        (
            machine("mem_size_mib", json!(u64::MAX)),
            "machine-config.mem_size_mib",
        ),
        (machine("smt", json!(true)), "machine-config.vcpu_count"),
        (machine("sockets", json!(0)), "machine-config.sockets"),
        (
            machine("huge_pages", json!("2M")),
            "machine-config.mem_size_mib",
        ),
        (
            machine("cpu_template", json!("T3")),
            "machine-config.cpu_template",
        ),
        (machine("uuid", json!("1234")), "machine-config.uuid"),
        (json!({"boot-source": {}}), "boot-source.kernel_image_path"),
        (
            json!({"drives": [root("a"), root("b")]}),
            "drives[1].is_root_device",
        ),
        (json!({"drives": [root("a/b")]}), "drives[0].drive_id"),
        (drive("partuuid", json!("1 init=/x")), "drives[0].partuuid"),
        (
            drive("backing", json!([{"path": "b"}])),
            "drives[0].backing",
        ),
        (drive("serial", json!("s".repeat(21))), "drives[0].serial"),
        (scsi("serial", json!("s".repeat(37))), "drives[0].serial"),
        (scsi("num_queues", json!(2)), "drives[0].num_queues"),
        (cdrom("bus", json!("virtio")), "drives[0].bus"),
        (
            cdrom("is_read_only", json!(false)),
            "drives[0].is_read_only",
        ),
        (cdrom("socket", json!("s")), "drives[0].path_on_host"),
        (
            with(drive("format", json!("qcow2")), "shareable", json!(true)),
            "drives[0].shareable",
        ),
        (drive("socket", json!("s")), "drives[0].path_on_host"),
        (
            json!({"vsock": {"guest_cid": 2, "uds_path": "v"}}),
            "vsock.guest_cid",
        ),
        (
            json!({"filesystems": [{"fs_id": "a", "tag": "t".repeat(37), "socket": "a"}]}),
            "filesystems[0].tag",
        ),
        (json!({"console": {"ports": [{}]}}), "console.ports[0].name"),
        (
            json!({"mmds-config": {"network_interfaces": ["x"]}}),
            "mmds-config.network_interfaces",
        ),
        (
            json!({"memory-hotplug": {"total_size_mib": 200}}),
            "memory-hotplug.total_size_mib",
        ),
    ];
    for (config, field) in cases {
        assert_eq!(verdict(&config).unwrap_err().field, field, "{config}");
    }
    assert_eq!(verdict(&machine("sockets", json!(3))), Ok(()));
    assert_eq!(verdict(&drive("format", json!("qcow2"))), Ok(()));
    assert_eq!(verdict(&scsi("serial", json!("s".repeat(36)))), Ok(()));
    assert_eq!(verdict(&cdrom("path_on_host", Value::Null)), Ok(()));
}
