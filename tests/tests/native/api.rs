//! The API's manners: refusals, clients that misbehave, health, events and metrics.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::process::Command;

use husk_tests::*;

#[test]
fn a_refused_request_changes_nothing() {
    let vmm = Vmm::spawn();
    vmm.write("disk", &[0; 512]);
    vmm.add_drive("a", "disk", json!({"is_root_device": true}));
    vmm.api
        .put("/vsock", json!({"guest_cid": 3, "uds_path": "v.sock"}));
    let before = vmm.api.get("/vm/config");
    let drive = |id: &str, path: &str| json!({"drive_id": id, "path_on_host": path, "is_root_device": true});
    let cases = [
        (
            "PUT",
            "/drives/a",
            drive("a", "missing"),
            "cannot open \"missing\": No such file",
        ),
        ("PUT", "/drives/a", drive("a", "."), "Is a directory"),
        (
            "PUT",
            "/drives/a",
            drive("b", "disk"),
            "\"a\" in the path, but \"b\" in the body",
        ),
        (
            "PUT",
            "/drives/b",
            drive("b", "disk"),
            "another device is the root already",
        ),
        (
            "PUT",
            "/machine-config",
            json!({"vcpu_count": 255, "mem_size_mib": 1}),
            "not between 1 and 254",
        ),
        (
            "PATCH",
            "/machine-config",
            json!({"mem_size_mib": -1}),
            "mem_size_mib",
        ),
        (
            "PUT",
            "/boot-source",
            json!({"kernel_image_path": "missing"}),
            "No such file",
        ),
        (
            "PUT",
            "/vsock",
            json!({"guest_cid": 4, "uds_path": "disk"}),
            "not a socket",
        ),
        (
            "PUT",
            "/vsock",
            json!({"guest_cid": 4, "uds_path": "api.sock"}),
            "the API's socket",
        ),
        (
            "PUT",
            "/vm/config",
            json!({"vsock": {"guest_cid": 4, "uds_path": "w.sock"}, "serial": {"serial_out_path": "a/b"}}),
            "serial",
        ),
        (
            "PATCH",
            "/vm",
            json!({"state": "Paused"}),
            "has not been started",
        ),
        (
            "PUT",
            "/actions",
            json!({"action_type": "InstanceStart"}),
            "nothing to boot",
        ),
    ];
    for (method, path, body, cause) in cases {
        assert_contains(&vmm.api.request(method, path, body).fault(), cause);
        assert_eq!(vmm.api.get("/vm/config"), before, "after {method} {path}");
    }
    assert!(vmm.path("v.sock").exists() && !vmm.path("w.sock").exists());
}

#[test]
fn a_failed_start_can_be_corrected_and_leaks_nothing() {
    let mut vmm = Launch::new(Transport::Pci).spawn();
    vmm.write("disk", &[0; 512]);
    vmm.add_drive("disk", "disk", json!({}));
    vmm.api
        .put("/boot-source", json!({"kernel_image_path": "disk"}));
    let start = |vmm: &Vmm| {
        vmm.api
            .request("PUT", "/actions", json!({"action_type": "InstanceStart"}))
            .fault()
    };
    let descriptors = vmm.status().list("fd").len();
    (0..5).for_each(|_| assert_contains(&start(&vmm), "neither an ELF file nor a bzImage"));
    wait_until("descriptors to be closed", || {
        vmm.status().list("fd").len() <= descriptors
    });
    vmm.api.put(
        "/boot-source",
        json!({"kernel_image_path": test_guest(), "boot_args": "x".repeat(2048)}),
    );
    assert_contains(&start(&vmm), "Linux takes 2047");
    assert_eq!(vmm.api.get("/")["state"], "Not started");

    vmm.boot_guest("block-info:0 spin");
    assert_contains(&vmm.result("block-info"), "sectors=1");
    assert_contains(&start(&vmm), "the VM is running");
    assert_contains(
        &vmm.api.request("PUT", "/entropy", json!({})).fault(),
        "the VM is running",
    );
}

#[test]
fn every_thread_has_its_own_filter_before_the_api_answers() {
    let vmm = Vmm::spawn();
    vmm.api.put("/entropy", json!({}));
    let filters = |thread: &ProcessStatus| thread.field("Seccomp_filters").parse::<u32>().unwrap();
    let control = filters(&vmm.status());
    assert!(control > filters(&ProcessStatus(std::process::id())));
    vmm.boot_guest("spin");
    let named = |name| {
        vmm.status().threads().into_iter().find(|thread| {
            fs::read_to_string(format!("/proc/{}/comm", thread.0))
                .is_ok_and(|comm| comm.trim() == name)
        })
    };
    for (name, expected) in [
        ("api", control),
        ("vcpu0", control + 1),
        ("serial", control + 1),
        ("rng", control + 1),
    ] {
        assert_eq!(filters(&named(name).expect(name)), expected, "{name}");
    }
}

#[test]
fn a_missing_or_false_kvm_is_explained() {
    let folder = scratch();
    fs::write(
        folder.path().join("vm.json"),
        json!({"boot-source": {"kernel_image_path": test_guest()}}).to_string(),
    )
    .unwrap();
    let no_privilege = "setpriv --bounding-set -all --inh-caps -all";
    let cases = [
        ("true", "", "KVM is missing: turn on virtualization"),
        (
            "mknod -m 0 /dev/kvm c 10 232",
            no_privilege,
            "KVM is forbidden to this user",
        ),
        ("touch /dev/kvm", "", "/dev/kvm is not KVM"),
    ];
    for (prepare, wrapper, message) in cases {
        let script = format!(
            "mount -t tmpfs none /dev; {prepare}; exec {wrapper} \"$0\" --no-api --config-file vm.json"
        );
        let mut vmm = Process::spawn(
            Command::new("unshare")
                .current_dir(&folder)
                .args(["-m", "sh", "-ec", &script])
                .arg(program("husk-vmm")),
        );
        assert_eq!(vmm.exit_code(), 152);
        assert_contains(&vmm.stderr.finish(), message);
    }
}

#[test]
fn lent_descriptors_stand_in_for_paths_that_landlock_forbids() {
    let mut vmm = Launch::default().args(["--landlock"]).spawn();
    vmm.write("disk", &[0; 1024]);
    let drive = json!({"drive_id": "d", "path_on_host": "disk", "is_root_device": false});
    assert_contains(
        &vmm.api.request("PUT", "/drives/d", drive.clone()).fault(),
        "Permission denied",
    );
    vmm.api
        .lend("disk", &[File::open(vmm.path("disk")).unwrap().as_fd()]);
    assert_contains(
        &vmm.api.request("PUT", "/drives/d", drive.clone()).fault(),
        "not open for writing",
    );
    let open = |path| File::options().read(true).write(true).open(path).unwrap();
    vmm.api.lend("disk", &[open(vmm.path("disk")).as_fd()]);
    vmm.api.lend("/dev/kvm", &[open("/dev/kvm".into()).as_fd()]);
    vmm.api.lend(
        test_guest().to_str().unwrap(),
        &[File::open(test_guest()).unwrap().as_fd()],
    );
    vmm.api.put("/drives/d", drive);
    vmm.boot_guest("block-info:0");
    assert_contains(&vmm.result("block-info"), "sectors=2");
}

/// Sends raw bytes, and returns all that comes back.
fn exchange(api: &Api, request: &[u8]) -> String {
    let mut stream = api.connect();
    let _ = stream
        .write_all(request)
        .and_then(|()| stream.shutdown(std::net::Shutdown::Write));
    let mut answer = Vec::new();
    let _ = stream.read_to_end(&mut answer);
    String::from_utf8(answer).unwrap()
}

#[test]
fn requests_past_a_limit_are_refused_at_once() {
    let vmm = Vmm::spawn();
    let put = |body: &str| {
        format!(
            "PUT /mmds HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
    };
    let cases = [
        ("\0\0garbage\r\n\r\n".into(), "not HTTP"),
        (
            format!("GET /{} HTTP/1.1\r\n\r\n", "a".repeat(30_000)),
            "head is over 16384 bytes",
        ),
        (
            "PUT /mmds HTTP/1.1\r\nContent-Length: 18446744073709551615\r\n\r\n".into(),
            "the limit is 1048576",
        ),
        (
            "PUT /mmds HTTP/1.1\r\nContent-Length: -1\r\n\r\n".into(),
            "not a number",
        ),
        (
            "PUT /mmds HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n".into(),
            "send Content-Length",
        ),
        (put(&"[".repeat(100_000)), "recursion limit"),
        (
            put(&format!("\"{}\"", "a".repeat(60_000))),
            "413 Payload Too Large",
        ),
    ];
    cases.iter().for_each(|(request, cause)| {
        assert_contains(&exchange(&vmm.api, request.as_bytes()), cause)
    });
    let pipelined = exchange(
        &vmm.api,
        (put("{\"a\":\"b\"}") + "GET http://localhost/mmds HTTP/1.1\r\n\r\n").as_bytes(),
    );
    assert!(
        pipelined.starts_with("HTTP/1.1 204") && pipelined.ends_with("{\"a\":\"b\"}"),
        "{pipelined}"
    );
}

#[test]
fn slow_idle_and_vanishing_clients_lock_nobody_out() {
    let vmm = Vmm::spawn();
    vmm.api.get("/");
    let threads = vmm.status().threads().len();
    let beginnings: [&[u8]; 4] = [
        b"",
        b"GET / HT",
        b"PUT /entropy HTTP/1.1\r\nContent-Length: 9\r\n\r\n{}",
        b"GET /events HTTP/1.1\r\n\r\n",
    ];
    let connect = |beginning: &[u8]| {
        let mut client = vmm.api.connect();
        let _ = client.write_all(beginning);
        client
    };
    let clients: Vec<_> = beginnings
        .into_iter()
        .cycle()
        .take(500)
        .map(connect)
        .collect();
    assert_eq!(vmm.api.get("/health")["healthy"], true);
    drop(clients);
    wait_until("their threads to end", || {
        vmm.status().threads().len() <= threads
    });
    assert_eq!(vmm.api.get("/vm/config")["entropy"], Value::Null);
}

#[test]
fn health_names_a_worker_that_is_stuck() {
    let mut vmm = Vmm::spawn();
    vmm.api.put("/entropy", json!({}));
    vmm.boot_guest("spin");
    vmm.process.stdout.expect("guest: ready");
    assert_eq!(
        vmm.api.get("/health"),
        json!({"healthy": true, "culprits": {}})
    );
    for name in ["rng", "vcpu0", "husk-vmm"] {
        let thread = vmm.status().thread(name);
        let stopped = crate::sys::StoppedThread::new(thread.0);
        let response = vmm.api.request("GET", "/health", Value::Null);
        assert_eq!(response.status, 503);
        let culprit = if name == "husk-vmm" { "control" } else { name };
        assert_contains(
            response.json()["culprits"][culprit].as_str().unwrap(),
            "no answer",
        );
        assert_eq!(vmm.api.get("/")["state"], "Running");
        drop(stopped);
    }
    assert_eq!(vmm.api.get("/health")["healthy"], true);
}

#[test]
fn events_metrics_and_the_log_tell_the_vms_story() {
    let mut vmm = Launch::default()
        .args(["--id", "story", "--log-format", "json"])
        .spawn();
    vmm.api.put("/entropy", json!({}));
    vmm.boot_guest("rng:100 shell");
    vmm.result("rng");
    let metrics = vmm.api.request("GET", "/metrics", Value::Null).body;
    assert_contains(
        &metrics,
        "husk_queue_to_guest_bytes_total{vm=\"story\",device=\"rng\",queue=\"0\"} 100\n",
    );
    assert_contains(&metrics, "husk_state{vm=\"story\",state=\"running\"} 1\n");

    let events = vmm.api.events();
    vmm.api.patch("/vm", json!({"state": "Paused"}));
    vmm.api.action("Reset");
    assert_eq!(vmm.api.get("/")["state"], "Paused");
    vmm.api.patch("/vm", json!({"state": "Resumed"}));
    vmm.result("rng");
    vmm.process.send("pvpanic\n");
    assert_eq!(vmm.process.exit_code(), 3);
    let text = events.finish();
    let events: Vec<Value> = text
        .lines()
        .filter(|line| line.starts_with('{'))
        .map(|line| line.parse().unwrap())
        .collect();
    let kinds: Vec<_> = events
        .iter()
        .map(|event| event["event"].as_str().unwrap())
        .collect();
    assert_eq!(
        kinds,
        [
            "started", "paused", "rebooted", "resumed", "panicked", "exited"
        ]
    );
    assert_eq!(
        (&events[5]["reason"], &events[5]["status"]),
        (&json!("panic"), &json!(3))
    );
    let record: Value = vmm
        .process
        .stderr
        .finish()
        .lines()
        .last()
        .unwrap()
        .parse()
        .unwrap();
    assert_eq!(
        (&record["id"], &record["level"]),
        (&json!("story"), &json!("error"))
    );
}

#[test]
fn sockets_can_have_paths_longer_than_a_socket_address() {
    let (husk, folder) = (Husk::new(), "f".repeat(150));
    // The tests reach the sockets through the link.
    husk.run(&format!("mkdir {folder}; ln -s {folder} short"));
    let config = json!({
        "boot-source": {"kernel_image_path": test_guest(), "boot_args": "do=vsock-call:9"},
        "vsock": {"guest_cid": 3, "uds_path": format!("{folder}/vsock")},
        "console": {"ports": [{"name": "port", "socket": format!("{folder}/{}", "n".repeat(150))}]},
    });
    std::fs::write(husk.path("vm.json"), config.to_string()).unwrap();
    let listener = std::os::unix::net::UnixListener::bind(husk.path("short/vsock_9")).unwrap();
    listener.set_nonblocking(true).unwrap();
    let mut vmm = husk.spawn(&format!(
        "husk-vmm --api-sock {folder}/api --config-file vm.json"
    ));
    let _connection = wait_for("the guest's connection", || {
        assert!(vmm.status().is_none(), "{}", vmm.stderr.finish());
        listener.accept().ok()
    });
    assert_eq!(husk.run(&format!("find {folder} -type s | wc -l")), "4");
    husk.run(&format!("husk stop --force --api-sock {folder}/api"));
    vmm.wait();
    assert_eq!(husk.run("ls short/"), "vsock_9");
}
