//! The corners of Firecracker's interface that need no Linux guest.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use husk_tests::*;

#[test]
fn flags_and_exit_statuses_are_firecrackers() {
    assert_eq!(
        run(Command::new(program("husk-vmm"))
            .arg0("/bin/firecracker")
            .arg("--version"))
        .trim(),
        "Firecracker v1.16.0"
    );
    let folder = scratch();
    fs::write(
        folder.path().join("bad.json"),
        "{\n\"machine-config\": {\"vcpu_count\": \"2\"}}",
    )
    .unwrap();
    let cases = [
        ("--no-such-flag", 153, "--no-such-flag"),
        ("--no-api", 153, "needs --config-file"),
        ("--id a_b", 153, "--id"),
        ("--boot-timer", 153, "--boot-timer is not supported"),
        ("--descriptor a=99", 153, "descriptor 99 is not open"),
        ("--no-api --config-file none.json", 152, "No such file"),
        (
            "--no-api --config-file bad.json",
            152,
            "machine-config.vcpu_count: invalid type: string \"2\", expected u8 at line 2",
        ),
    ];
    for (flags, status, cause) in cases {
        let mut vmm = Process::spawn(
            Command::new(program("husk-vmm"))
                .current_dir(&folder)
                .args(flags.split(' ')),
        );
        assert_eq!(vmm.exit_code(), status, "{flags}");
        assert_contains(&vmm.stderr.finish(), cause);
    }
}

#[test]
fn a_config_file_with_stray_keys_and_a_static_template_starts() {
    let husk = Husk::new();
    let config = json!({
        "boot-source": {"kernel_image_path": test_guest(), "boot_args": "do=pvpanic"},
        "machine-config": {"vcpu_count": 1, "mem_size_mib": 64, "cpu_template": "T2S"},
        "enable_diff_snapshots": true,
    });
    fs::write(husk.path("vm.json"), config.to_string()).unwrap();
    let warning = r#"the unknown key "enable_diff_snapshots" is ignored"#;
    husk.assert_exits("husk-vmm --no-api --config-file vm.json", 3, warning);
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    let vmm = Vmm::spawn();
    let cases = [
        (
            "PATCH",
            "/machine-config",
            json!({"cpu_template": "T3"}),
            "cpu_template",
        ),
        (
            "PATCH",
            "/machine-config",
            json!({"gdb_socket_path": "g"}),
            "gdb_socket_path",
        ),
        (
            "PUT",
            "/balloon",
            json!({"amount_mib": 0, "deflate_on_oom": true, "free_page_hinting": true}),
            "free_page_hinting",
        ),
        (
            "PATCH",
            "/balloon/hinting/start",
            json!({}),
            "hinting is not supported",
        ),
        (
            "PUT",
            "/cpu-config",
            json!({"reg_modifiers": []}),
            "reg_modifiers",
        ),
    ];
    for (method, path, body, name) in cases {
        assert_contains(&vmm.api.request(method, path, body).fault(), name);
    }
}

#[test]
fn the_log_the_metrics_and_the_serial_port_go_where_they_are_sent() {
    let mut vmm = Vmm::spawn();
    run(Command::new("mkfifo").arg(vmm.path("unread")));
    vmm.api
        .put("/logger", json!({"log_path": "unread", "level": "Debug"}));
    vmm.api.put("/metrics", json!({"metrics_path": "unread"}));
    (0..1500).for_each(|_| vmm.api.action("FlushMetrics"));

    vmm.api.put(
        "/logger",
        json!({"log_path": "log", "level": "info", "show_level": true}),
    );
    vmm.api.put(
        "/metrics",
        json!({"metrics_path": "metrics", "emit_id": true}),
    );
    vmm.api.put("/serial", json!({"serial_out_path": "serial"}));
    vmm.write("disk", &[0; 4096]);
    vmm.add_drive("d", "disk", json!({}));
    vmm.boot_guest("block-sum:0:0:8");
    assert_eq!(vmm.process.exit_code(), 0);
    let read = |name| fs::read_to_string(vmm.path(name)).unwrap();
    assert_contains(&read("serial"), "guest: done");
    assert_contains(&read("log"), ":INFO] the guest reset itself");
    let metrics: Value = read("metrics").parse().unwrap();
    // This client requires every field.
    let strict: fctools::extension::metrics::Metrics =
        serde_json::from_value(metrics.clone()).unwrap();
    assert_eq!(strict.block.read_bytes, 4096);
    let _: fctools::extension::metrics::BlockMetrics =
        serde_json::from_value(metrics["block_d"].clone()).unwrap();
    assert_eq!(
        (&metrics["id"], &metrics["block_d"]["read_bytes"]),
        (&json!("anonymous-instance"), &json!(4096))
    );
}

#[test]
fn a_drives_rate_limit_holds_requests_until_it_is_lifted() {
    let mut vmm = Vmm::spawn();
    vmm.write("disk", &[0; 512]);
    vmm.add_drive(
        "d",
        "disk",
        json!({"rate_limiter": {"ops": {"size": 1, "refill_time": 3_600_000}}}),
    );
    vmm.boot_guest("block-sum:0:0:1 block-write:0:0:1:1");
    vmm.result("block-sum");
    // Pausing serves whatever may be served.
    for state in ["Paused", "Resumed"].repeat(20) {
        vmm.api.patch("/vm", json!({"state": state}));
    }
    assert_eq!(fs::read(vmm.path("disk")).unwrap(), [0; 512]);
    vmm.api.patch(
        "/drives/d",
        json!({"drive_id": "d", "rate_limiter": {"ops": {"size": 0, "refill_time": 0}}}),
    );
    assert_eq!(vmm.result("block-write"), "ok");
}

#[test]
fn an_interfaces_rate_limit_holds_frames_until_it_is_lifted() {
    for direction in ["rx_rate_limiter", "tx_rate_limiter"] {
        let netns = Netns::new();
        netns.add_tap("tap0", "10.0.0.1/24");
        let mut vmm = Launch::default().netns(&netns).spawn();
        // The one frame that passes is ARP, or some other of the host's.
        vmm.api.put("/network-interfaces/eth0", json!({"iface_id": "eth0", "host_dev_name": "tap0", "guest_mac": "06:00:00:00:00:02", direction: {"ops": {"size": 1, "refill_time": 3_600_000}}}));
        vmm.boot_guest("net-echo:1 spin");
        vmm.result("net-echo");
        let socket = netns.enter(|| std::net::UdpSocket::bind("10.0.0.1:0").unwrap());
        socket.send_to(b"held", "10.0.0.2:7").unwrap();
        socket
            .set_read_timeout(Some(std::time::Duration::from_millis(300)))
            .unwrap();
        assert!(socket.recv(&mut [0; 9]).is_err(), "{direction}");

        vmm.api.patch(
            "/network-interfaces/eth0",
            json!({"iface_id": "eth0", direction: {"ops": {"size": 0, "refill_time": 0}}}),
        );
        socket.send_to(b"free", "10.0.0.2:7").unwrap();
        socket.set_read_timeout(Some(wait_timeout())).unwrap();
        assert_eq!(socket.recv(&mut [0; 9]).unwrap(), 4);
    }
}

#[test]
fn the_rngs_rate_limit_holds_requests() {
    let mut vmm = Vmm::spawn();
    let limiter = json!({"ops": {"size": 1, "refill_time": 3_600_000}});
    vmm.api.put("/entropy", json!({"rate_limiter": limiter}));
    vmm.boot_guest("rng:4 rng:4");
    vmm.result("rng");
    for state in ["Paused", "Resumed"].repeat(20) {
        vmm.api.patch("/vm", json!({"state": state}));
    }
    vmm.api.action("PowerOff");
    assert_eq!(vmm.process.exit_code(), 4);
    assert_eq!(vmm.process.stdout.finish().matches("rng: ").count(), 1);
}

#[test]
fn the_serial_ports_rate_limit_drops_what_is_over_it() {
    let mut vmm = Vmm::spawn();
    let limiter = json!({"size": 2000, "refill_time": 3_600_000});
    vmm.api.put(
        "/serial",
        json!({"serial_out_path": "serial", "rate_limiter": limiter}),
    );
    vmm.boot_guest("serial-flood:8");
    assert_eq!(vmm.process.exit_code(), 0);
    // The bucket gains a byte every 1.8 seconds.
    let len = fs::read(vmm.path("serial")).unwrap().len();
    assert!((2000..3000).contains(&len), "{len} bytes came out");
}

#[test]
fn guest_memory_can_be_in_transparent_huge_pages() {
    let mut vmm = Vmm::spawn();
    vmm.api
        .patch("/machine-config", json!({"huge_pages": "Transparent"}));
    vmm.boot_guest("memory spin");
    vmm.result("memory");
    let advised =
        |line: &str| line.starts_with("VmFlags:") && line.contains(" hg") && line.contains(" nr");
    assert!(vmm.status().read("smaps").lines().any(advised));
}
