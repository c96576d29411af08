//! Finding a pod and entering it.

use std::fs;
use std::process::Command;

use husk_tests::*;
use rustix::process::Signal;

use crate::jailer::{Base, refusal, wrapped};

const SECRET: &str = "open-sesame-4711";

/// A UUID that no other test, or run of this one, has.
fn new_uuid() -> String {
    fs::read_to_string("/proc/sys/kernel/random/uuid")
        .unwrap()
        .trim()
        .into()
}

fn pod_with(uuid: &str, secret: &str) -> Pod {
    Pod::run(
        Netns::new(),
        Pod::idle_command()
            .env("HUSK_VM_UUID", uuid)
            .env("HUSK_SECRET", secret),
    )
}

fn by_uuid(base: &Base, uuid: &str, secret_file: &str) -> Command {
    let path = base.folder.path().join("secret");
    fs::write(&path, secret_file).unwrap();
    base.jailer(&["--pod-uuid", uuid, "--secret-file", path.to_str().unwrap()])
}

#[test]
fn the_vmm_runs_in_the_pods_namespaces_and_cgroups() {
    let pod = Pod::idle();
    fs::write(format!("/proc/{}/oom_score_adj", pod.pid), "321").unwrap();
    let mut vmm = Launch::default()
        .jailed(&["--pod-pid", &pod.pid.to_string()])
        .spawn();
    vmm.boot_guest("shell");
    assert_eq!(vmm.result("guest"), "ready");
    vmm.status().assert_in_pod_of(ProcessStatus(pod.pid));
    vmm.status().assert_unprivileged(JAIL_USER);
    assert_eq!(vmm.status().read("oom_score_adj"), "321\n");
    assert!(
        !pod.cgroup.processes().contains(&vmm.process.id()),
        "the jailer stays outside"
    );
    vmm.process.send("pvpanic\n");
    assert_eq!(vmm.process.exit_code(), 3);
}

#[test]
fn the_vmm_outlives_the_jailer_and_dies_with_the_pod() {
    for detach in [&[][..], &["--daemonize"]] {
        let mut pod = Pod::idle();
        let mut vmm = Launch::default()
            .jailed(&[&["--pod-pid", &pod.pid.to_string()], detach].concat())
            .spawn();
        if detach.is_empty() {
            vmm.process.signal(Signal::KILL);
        }
        vmm.process.wait();
        assert_eq!(vmm.api.get("/")["state"], "Not started");
        pod.kill();
        assert!(!vmm.status().is_alive());
        assert_eq!(pod.cgroup.processes(), [0; 0]);
    }
}

#[test]
fn the_jailer_passes_a_signal_on() {
    let pod = Pod::idle();
    let mut vmm = Launch::default()
        .jailed(&["--pod-pid", &pod.pid.to_string()])
        .spawn();
    vmm.process.signal(Signal::TERM);
    assert_ne!(vmm.process.exit_code(), 0);
    assert!(!vmm.status().is_alive());
}

#[test]
fn a_pod_is_found_by_uuid_and_secret() {
    let (uuid, base) = (new_uuid(), Base::new());
    let _impostor = pod_with(&uuid, "a-guess");
    let pod = pod_with(&uuid, SECRET);
    // A younger process of the container, as `kubectl exec` makes, in a network namespace of its own.
    let mut exec = Command::new("nsenter");
    exec.args([
        "-t",
        &pod.pid.to_string(),
        "-m",
        "-p",
        "unshare",
        "--net",
        "sh",
        "-c",
        "echo in; read -r _",
    ]);
    let mut exec = Process::spawn(exec.env("HUSK_VM_UUID", &uuid).env("HUSK_SECRET", SECRET));
    exec.stdout.expect("in");
    // `nsenter` itself is in the pod's mount namespace but not its PID namespace: a second container.
    assert_contains(
        &refusal(&mut by_uuid(&base, &uuid, SECRET)),
        "in different containers",
    );
    exec.signal(Signal::KILL);
    exec.wait();

    let (jailer, vmm) = base.start(&mut by_uuid(
        &base,
        &uuid.to_uppercase(),
        &format!("{SECRET}\nexpires=2999-01-01T00:00:00Z\n"),
    ));
    vmm.assert_in_pod_of(ProcessStatus(pod.pid));
    for text in [
        vmm.read("cmdline"),
        vmm.read("environ"),
        jailer.stderr.text(),
    ] {
        assert!(!text.contains(SECRET));
    }
}

#[test]
fn a_wrong_expired_or_ambiguous_secret_starts_nothing() {
    let (uuid, base) = (new_uuid(), Base::new());
    let refused = |uuid: &str, file: &str, cause| {
        let message = refusal(&mut by_uuid(&base, uuid, file));
        assert_contains(&message, cause);
        assert!(!message.contains(SECRET) && !base.root().exists());
    };
    let _pod = pod_with(&uuid, SECRET);
    refused(&uuid, &format!("{SECRET}2"), "does not match");
    refused(
        &uuid,
        &format!("{SECRET}\nexpires=1700000000"),
        "expired at 2023-11-14",
    );
    refused(&uuid, "", "empty");
    refused(&new_uuid(), SECRET, "no process has");
    let _twin = pod_with(&uuid, SECRET);
    refused(&uuid, SECRET, "in different containers");
}

#[test]
fn a_pod_that_shares_the_hosts_namespaces_needs_a_flag() {
    // The stand-in pod plays the host here: the jailer runs inside it.
    let (host, base) = (Pod::idle(), Base::new());
    let on_host = |unshare: &str, flags: &[&str]| {
        let script = format!(
            r#"unshare {unshare} sleep 1000 >/dev/null 2>&1 &
            until pid=$(pgrep -fx 'sleep 1000'); do :; done
            status=0; "$@" --pod-pid "$pid" || status=$?
            kill -9 "$pid"; wait; exit "$status""#
        );
        wrapped(
            &["nsenter", "-t", &host.pid.to_string(), "-m", "-p", "-n"],
            &script,
            &base.jailer(flags),
        )
    };
    assert_contains(&refusal(&mut on_host("--net", &[])), "--allow-host-pid");
    assert_contains(
        &refusal(&mut on_host("--pid --fork", &[])),
        "--allow-host-network",
    );
    host.netns
        .shell("ip link add eth0 type veth peer name peer0");
    assert_contains(
        &refusal(&mut on_host(
            "--pid --fork",
            &["--allow-host-network", "--network", "bridge"],
        )),
        "never taken over",
    );
    run(&mut on_host(
        "",
        &["--allow-host-network", "--allow-host-pid", "--daemonize"],
    ));
}

#[test]
fn in_a_user_namespace_the_ids_are_the_pods() {
    let (pod, base) = (Pod::in_user_namespace(200_000), Base::new());
    let pid = pod.pid.to_string();
    let mut unmapped = Command::new(program("husk-jailer"));
    unmapped
        .args([
            "--id",
            "x",
            "--uid",
            "1000",
            "--gid",
            "0",
            "--pod-pid",
            &pid,
            "--exec-file",
        ])
        .arg(&base.vmm);
    assert_contains(&refusal(&mut unmapped), "1000 is not in its uid_map");
    let (_jailer, vmm) = base.start(&mut base.jailer(&["--pod-pid", &pid]));
    vmm.assert_in_pod_of(ProcessStatus(pod.pid));
    vmm.assert_unprivileged(200_107);
}

#[test]
fn a_read_only_cgroup_tree_is_fine_only_from_inside_the_pods_cgroup() {
    let (pod, base) = (Pod::idle(), Base::new());
    let jailer = base.jailer(&["--pod-pid", &pod.pid.to_string()]);
    let seal = r#"for point in $(findmnt -nlo TARGET -t cgroup,cgroup2); do mount -o remount,bind,ro "$point"; done; exec "$@""#;
    let message = refusal(&mut wrapped(&["unshare", "--mount"], seal, &jailer));
    assert_contains(&message, "cannot join the cgroup");
    assert_contains(&message, "Read-only file system");
    let (_jailer, vmm) = base.start(&mut wrapped(
        &["unshare", "--mount"],
        &(pod.cgroup.join_script() + seal),
        &jailer,
    ));
    vmm.assert_in_pod_of(ProcessStatus(pod.pid));
}

#[test]
fn the_hosts_proc_may_be_mounted_elsewhere() {
    let (pod, base, proc) = (Pod::idle(), Base::new(), scratch());
    let jailer = base.jailer(&[
        "--pod-pid",
        &pod.pid.to_string(),
        "--proc",
        proc.path().to_str().unwrap(),
    ]);
    let script = format!(
        r#"mount --rbind /proc {}; mount -t tmpfs none /proc; exec "$@""#,
        proc.path().display()
    );
    let (_jailer, vmm) = base.start(&mut wrapped(&["unshare", "--mount"], &script, &jailer));
    vmm.assert_in_pod_of(ProcessStatus(pod.pid));
}

#[test]
fn the_pod_cannot_trace_a_vmm_that_has_not_yet_protected_itself() {
    // This program never makes itself undumpable, and waits on its input for ever.
    let (pod, mut base) = (Pod::idle(), Base::new());
    base.vmm = base.folder.path().join("waits");
    let source =
        "int read(int, char *, long); int main(void) { char byte; return read(0, &byte, 1); }";
    shell(&format!(
        "echo '{source}' | cc -xc - -o {}",
        base.vmm.display()
    ));
    let _jailer = Process::spawn(&mut base.jailer(&["--pod-pid", &pod.pid.to_string()]));
    let vmm = wait_for("the program", || {
        let mut members = pod.cgroup.processes().into_iter();
        members
            .find(|pid| fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"waits\n"))
    });
    assert_eq!(ProcessStatus(vmm).field("Gid"), "107 107 107 107");
    // The kernel guards this file as it guards ptrace.
    let outcome = Command::new("setpriv")
        .args(["--reuid=107", "--regid=107", "--clear-groups", "cat"])
        .arg(format!("/proc/{vmm}/environ"))
        .output()
        .unwrap();
    assert_contains(
        &String::from_utf8_lossy(&outcome.stderr),
        "Permission denied",
    );
}

#[test]
fn a_pod_that_holds_the_vmm_still_does_not_hold_the_jailer() {
    let (pod, base) = (Pod::idle(), Base::new());
    let mut freezers = pod
        .cgroup
        .folders
        .iter()
        .map(|folder| folder.join("cgroup.freeze"));
    let freezer = freezers
        .find(|file| file.exists())
        .expect("this test needs cgroup version 2");
    fs::write(&freezer, "1").unwrap();
    let before = pod.cgroup.processes().len();
    let mut jailer = Process::spawn(&mut base.jailer(&["--pod-pid", &pod.pid.to_string()]));
    assert_eq!(jailer.exit_code(), 1);
    assert_contains(&jailer.stderr.finish(), "did not start within");
    assert_eq!(pod.cgroup.processes().len(), before);
}
