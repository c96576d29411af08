//! Shared folders and shared memory, from the host's side.

use std::process::Command;

use husk_tests::*;
use rustix::process::Signal;

const RUN: &str = "husk run --kernel $GUEST --append do=shell";

fn with_folders() -> Husk {
    let husk = Husk::with(&["helpers"]);
    husk.run("mkdir a b; touch a/in-a b/in-b");
    husk
}

/// The processes that serve this test's folders, and are in their sandboxes.
fn servers(husk: &Husk) -> Vec<ProcessStatus> {
    let found = husk.run(
        "for pid in $(pgrep -f \"[s]hared-dir $(pwd -P)/\"); do
           if grep -qs '^NSpid.*\t1$' /proc/$pid/status; then echo $pid; fi; done",
    );
    let pids = found.lines().map(|pid| pid.parse().unwrap());
    pids.map(ProcessStatus).collect()
}

/// What each of them has as its root.
fn served(husk: &Husk) -> Vec<String> {
    let list = |server: ProcessStatus| husk.try_run(&format!("ls /proc/{}/root/", server.0)).stdout;
    let mut roots = Vec::from_iter(servers(husk).into_iter().map(list));
    roots.sort();
    roots
}

#[test]
fn a_confined_server_lasts_exactly_as_long_as_its_share() {
    let husk = with_folders();
    let mut run = husk.spawn(&format!("{RUN} --share a"));
    run.stdout.expect("guest: ready");
    assert_eq!(served(&husk), ["in-a\n"]);
    let first = servers(&husk)[0].0;
    assert_eq!(
        husk.run(&format!(
            "awk '/^Seccomp:/ {{ print $2 }}' /proc/{first}/status"
        )),
        "2"
    );

    husk.assert_exits("husk attach --share b,tag=a", 1, "\"a\" is used twice");
    husk.assert_exits("husk attach --share a/in-a", 1, "not a folder");
    assert_eq!(husk.run("husk attach --share b,readonly"), "share1");
    husk.run("husk reboot --force");
    run.stdout.expect("guest: ready");
    wait_until("one server for each share", || {
        served(&husk) == ["in-a\n", "in-b\n"]
    });
    assert!(servers(&husk).iter().any(|server| server.0 == first));
    husk.run("husk detach --force --timeout 1ms share0");
    wait_until("the first server to end", || served(&husk) == ["in-b\n"]);

    husk.run("husk snapshot saved");
    run.signal(Signal::KILL);
    wait_until("the last server to end", || servers(&husk).is_empty());
    husk.assert_exits(
        "husk run --from-snapshot saved --share a --share b,tag=a",
        125,
        "two folders are shared as \"a\"",
    );
    let mut clone = husk.spawn("husk run --from-snapshot saved --share a,tag=b");
    clone.send("rng:1\n");
    clone.stdout.expect("rng: ");
    assert_eq!(served(&husk), ["in-a\n"]);
}

#[test]
fn a_folder_can_be_attached_only_where_memory_is_shared_which_a_clone_can_ask_for() {
    let husk = with_folders();
    let mut run = husk.spawn(&format!("{RUN} --disk size=1M"));
    run.send("block-write:0:0:8:1\nblock-sum:0:0:8\n");
    let sum = run.stdout.line_after("block-sum: ");
    husk.assert_exits("husk attach --share a", 1, "--shared-memory");
    husk.run("husk snapshot --stop saved");
    run.wait();
    // The second clone has the setting from its snapshot.
    for (flags, folder) in [("--shared-memory", "a"), ("", "b")] {
        let mut clone = husk.spawn(&format!("husk run --from-snapshot saved {flags}"));
        clone.send("block-sum:0:0:8\n");
        assert_eq!(clone.stdout.line_after("block-sum: "), sum);
        husk.run(&format!(
            "husk attach --share {folder}; husk snapshot --stop saved"
        ));
        clone.wait();
        let kib: u32 = husk.run("du -k saved/memory | cut -f1").parse().unwrap();
        assert!(kib < 32 << 10, "the memory file takes {kib} KiB");
    }
}

#[test]
fn the_api_takes_a_back_end_by_its_path_and_reports_its_end() {
    let vmm = Launch::new(Transport::Pci).spawn();
    let serve = |socket: &str| {
        let mut command = Command::new(fixture("helpers/virtiofsd"));
        command
            .arg("--shared-dir")
            .arg(&vmm.folder)
            .arg("--socket-path")
            .arg(vmm.path(socket));
        let mut server = Process::spawn(&mut command);
        server.stderr.expect("Waiting for vhost-user socket");
        server
    };
    let servers = ["first.sock", "second.sock"].map(serve);
    vmm.api.put(
        "/filesystems/a",
        json!({"fs_id": "a", "tag": "a", "socket": "first.sock"}),
    );
    vmm.api.put(
        "/boot-source",
        json!({"kernel_image_path": test_guest(), "boot_args": "do=shell"}),
    );
    let start = vmm
        .api
        .request("PUT", "/actions", json!({"action_type": "InstanceStart"}));
    assert_contains(&start.fault(), "shared_memory");
    vmm.api
        .patch("/machine-config", json!({"shared_memory": true}));
    vmm.api.action("InstanceStart");
    vmm.api.action("Reset");
    assert_eq!(vmm.api.get("/snapshot/blockers"), json!([]));
    vmm.api.patch("/vm", json!({"state": "Paused"}));
    let mut files =
        json!({"snapshot_path": vmm.path("state"), "mem_file_path": vmm.path("memory")});
    vmm.api.put("/snapshot/create", files.clone());

    let restored = Vmm::spawn();
    files["filesystem_overrides"] = json!([{"fs_id": "a", "socket": vmm.path("second.sock")}]);
    restored.api.put("/snapshot/load", files);
    assert_eq!(restored.api.get("/machine-config")["shared_memory"], true);
    drop(servers);
    wait_until("the VM to be unhealthy", || {
        let health = restored.api.request("GET", "/health", Value::Null).json();
        health["culprits"]["fs:a"] == "the vhost-user back end has gone"
    });
    assert_eq!(restored.api.get("/snapshot/blockers")[0]["device"], "fs:a");
}

#[test]
fn a_vm_that_cannot_be_saved_is_not_paused_for_the_attempt() {
    let husk = Husk::new();
    let mut run = husk.spawn(&format!("{RUN} --name vm --shared-memory"));
    run.stdout.expect("guest: ready");
    let _server = husk.spawn(
        "qemu-storage-daemon --blockdev null-co,node-name=n \
         --export vhost-user-blk,id=e,node-name=n,addr.type=unix,addr.path=blk.sock",
    );
    let connect = || std::os::unix::net::UnixStream::connect(husk.path("blk.sock")).ok();
    let connection = wait_for("the back end", connect);
    let api = Api {
        socket: husk.path("run/vm/api.sock"),
    };
    api.lend("blk", &[std::os::fd::AsFd::as_fd(&connection)]);
    api.put(
        "/drives/d",
        json!({"drive_id": "d", "is_root_device": false, "socket": "blk"}),
    );
    husk.assert_exits(
        "husk snapshot saved",
        1,
        "block:d: a vhost-user drive cannot be saved",
    );
    let events = api.events();
    run.signal(Signal::QUIT);
    assert!(!events.finish().contains("paused"));
}

/// The stand-in refuses namespaces, as a pod does, and then says what it was able to do.
#[test]
fn without_namespaces_a_server_reaches_no_file_of_the_users_but_its_folder() {
    let husk = with_folders();
    let stand_in = r#"#!/bin/sh
        case "$*" in *sandbox=namespace*) exit 1 ;; esac
        cd "$2"
        for attempt in 'cat in-a' "mkdir new$$" 'cat ../b/in-b' 'mkdir ../b/new' 'mknod null c 1 3'; do
          if $attempt 2>&-; then printf 'yes '; else printf 'no '; fi
        done"#;
    husk.run("mkdir bin");
    std::fs::write(husk.path("bin/virtiofsd"), stand_in).unwrap();
    let run = format!("chmod +x bin/virtiofsd; PATH=$PWD/bin:$PATH {RUN} --share a");
    husk.assert_exits(&run, 125, "did not start: yes yes no no no ");
    husk.assert_exits(
        &format!("{run},readonly"),
        125,
        "did not start: yes no no no no ",
    );
}
