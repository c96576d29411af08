//! Pods with a launcher: `husk run` with no privilege, and a jailer or `husk-node` outside.

use std::fs;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{chown, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use husk_tests::*;
use launcher::LaunchOptions;
use launcher::protocol::{self, JailerMessage, LaunchRequest};
use rustix::process::Signal;

use crate::jailer::refusal;

const SECRET: &str = "3.0123456789abcdef";

/// A pod's volume, which belongs to the pod's user and holds `husk` and the bare-metal guest.
struct Volume(TempDir);

impl Volume {
    fn new() -> Self {
        let volume = Self(scratch());
        chown(volume.path(""), Some(JAIL_USER), Some(JAIL_USER)).unwrap();
        fs::copy(program("husk"), volume.path("husk")).unwrap();
        fs::copy(test_guest(), volume.path("guest")).unwrap();
        volume
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `husk run` as a restricted pod runs it, with one supplementary group.
    fn husk_run(&self, flags: &[&str]) -> Command {
        let mut command = Command::new("setpriv");
        command.args([
            "--reuid=107",
            "--regid=107",
            "--groups=2000",
            "--bounding-set=-all",
            "--no-new-privs",
        ]);
        command
            .arg(self.path("husk"))
            .args(["run", "--append", "do=shell", "--memory", "64M", "--kernel"])
            .arg(self.path("guest"));
        command
            .args(flags)
            .env("HUSK_RUNTIME_DIR", self.path("run"));
        command
    }

    /// Starts a pod whose launcher listens on `launch.sock`.
    fn listening_pod(&self, netns: Netns, flags: &[&str]) -> Pod {
        let pod = Pod::run(
            netns,
            self.husk_run(flags)
                .arg("--pod-socket")
                .arg(self.path("launch.sock")),
        );
        wait_until("the launcher's socket", || {
            self.path("launch.sock").exists()
        });
        pod
    }
}

fn jailer(flag: &str, value: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut jailer = Command::new(program("husk-jailer"));
    jailer
        .arg("--exec-file")
        .arg(program("husk-vmm"))
        .arg(flag)
        .arg(value);
    jailer
}

/// Waits for the guest, and checks that its VMM is in the pod, as the pod's user.
#[track_caller]
fn running_vmm(pod: &mut Pod) -> ProcessStatus {
    pod.process.stdout.expect("guest: ready");
    let mut members = pod.cgroup.processes().into_iter().map(ProcessStatus);
    let vmm = members
        .find(|process| process.read("comm") == "husk-vmm\n")
        .expect("a VMM in the pod");
    vmm.assert_in_pod_of(ProcessStatus(pod.pid));
    vmm.assert_unprivileged(JAIL_USER);
    assert_eq!(vmm.field("Groups"), "2000");
    vmm
}

#[test]
fn a_launcher_without_privilege_gets_a_vm_its_console_and_its_status() {
    let (volume, netns) = (Volume::new(), Netns::new());
    netns.shell("ip link add eth0 up type veth peer name peer0; ip address add 10.1.0.2/24 dev eth0; ip route add default via 10.1.0.1");
    let mut pod = volume.listening_pod(netns, &[]);
    run(&mut jailer(
        "--pod-socket",
        format!(
            "/proc/{}/root{}",
            pod.pid,
            volume.path("launch.sock").display()
        ),
    ));
    let vmm = running_vmm(&mut pod);
    assert_contains(&pod.netns.shell("ip link show eth0"), "master husk-br");

    // Not even the host's root can write through the VMM's view of its files.
    assert!(
        vmm.list("root")
            .iter()
            .all(|name| ["husk-vmm", "lib", "lib64", "usr"].contains(&&**name))
    );
    for file in ["exe", "root/husk-vmm", "root/new"] {
        assert!(
            fs::File::options()
                .append(true)
                .create(true)
                .open(format!("/proc/{}/{file}", vmm.0))
                .is_err(),
            "{file}"
        );
    }
    pod.process.send("devices\npvpanic\n");
    assert_contains(&pod.process.stdout.line_after("devices: "), "pci/Network");
    assert_eq!(pod.process.exit_code(), 3);
}

#[test]
fn a_file_that_the_pod_cannot_read_does_not_reach_the_vm() {
    let volume = Volume::new();
    shell(&format!(
        "cd {}; umask 077; head -c 512 /dev/zero >roots.raw; ln -s roots.raw planted.raw",
        volume.path("").display()
    ));
    let mut husk = volume.husk_run(&[
        "--disk",
        volume.path("planted.raw").to_str().unwrap(),
        "--pod-socket",
        "unused",
    ]);
    let mut pod = Pod::run(Netns::new(), &mut husk);
    assert_eq!(pod.process.exit_code(), 125);
    assert_contains(&pod.process.stderr.finish(), "Permission denied");
}

#[test]
fn the_jailers_refusal_reaches_the_launcher() {
    let volume = Volume::new();
    let mut pod = volume.listening_pod(Netns::new(), &["--network", "tc,interface=net9"]);
    assert_contains(
        &refusal(&mut jailer("--pod-socket", volume.path("launch.sock"))),
        "net9",
    );
    assert_eq!(pod.process.exit_code(), 125);
    assert_contains(
        &pod.process.stderr.finish(),
        "no Ethernet interface \"net9\"",
    );
}

#[test]
fn a_link_in_place_of_the_socket_is_not_followed() {
    let folder = scratch();
    let target = UnixListener::bind(folder.path().join("other.sock")).unwrap();
    target.set_nonblocking(true).unwrap();
    symlink("other.sock", folder.path().join("launch.sock")).unwrap();
    assert_contains(
        &refusal(&mut jailer(
            "--pod-socket",
            folder.path().join("launch.sock"),
        )),
        "symbolic link",
    );
    assert!(target.accept().is_err());
}

/// Plays a launcher that answers the challenge with `send_request`, and returns the jailer's reply.
fn handshake(send_request: impl FnOnce(&UnixStream, u64)) -> (JailerMessage, Vec<OwnedFd>) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let mut command = jailer("--pod-fd", "0");
    command
        .args(["--allow-host-network", "--allow-host-pid"])
        .stdin(OwnedFd::from(theirs));
    let mut jailer = command.stderr(Stdio::null()).spawn().unwrap();
    drop(command);
    let JailerMessage::Challenge { nonce, .. } = protocol::receive(&ours, None).unwrap().message
    else {
        panic!("no challenge")
    };
    send_request(&ours, nonce);
    let answer = protocol::receive(&ours, None).unwrap();
    jailer.wait().unwrap();
    (answer.message, answer.descriptors)
}

#[test]
fn a_launcher_that_breaks_the_protocol_gets_no_vm() {
    let (null, folder) = (fs::File::open("/dev/null").unwrap(), scratch());
    let folder = fs::File::open(&folder).unwrap();
    let refused = |cause, send_request: &dyn Fn(&UnixStream, u64)| match handshake(send_request).0 {
        JailerMessage::Refused(reason) => assert_contains(&reason, cause),
        answer => panic!("{answer:?}"),
    };
    let ask = |id: &str| LaunchOptions {
        id: id.into(),
        ..LaunchOptions::default()
    };
    let send = |stream: &UnixStream, nonce, request, descriptors: &[_]| {
        protocol::send(stream, &LaunchRequest { nonce, request }, descriptors).unwrap()
    };
    let five = [null.as_fd(); 5];

    refused("does not come from", &|stream, nonce| {
        send(stream, !nonce, ask("vm"), &five)
    });
    refused("must hand over", &|stream, nonce| {
        send(stream, nonce, ask("vm"), &five[..4])
    });
    refused("must hand over", &|stream, nonce| {
        send(stream, nonce, ask("vm"), &[folder.as_fd(); 5])
    });
    refused("letters, digits", &|stream, nonce| {
        send(stream, nonce, ask("vm --no-seccomp"), &five)
    });
    refused("log level", &|stream, nonce| {
        send(
            stream,
            nonce,
            LaunchOptions {
                log_level: Some("--no-seccomp".into()),
                ..ask("vm")
            },
            &five,
        )
    });
    refused("unknown field `uid`", &|stream, nonce| {
        protocol::send(
            stream,
            &json!({"nonce": nonce, "request": {"uid": 0}}),
            &five,
        )
        .unwrap()
    });
    refused("longer than", &|mut stream, _| {
        stream.write_all(&[0xff; 4]).unwrap()
    });
    refused("does not come from", &|stream, nonce| {
        // Another process answers on our connection.
        let json = serde_json::to_vec(&LaunchRequest {
            nonce,
            request: ask("vm"),
        })
        .unwrap();
        let mut cat = Process::spawn_with_stdout(
            &mut Command::new("cat"),
            OwnedFd::from(stream.try_clone().unwrap()).into(),
        );
        cat.stdin
            .take()
            .unwrap()
            .write_all(&[&(json.len() as u32).to_le_bytes()[..], &json].concat())
            .unwrap();
        cat.wait();
    });
}

#[test]
fn the_vmm_dies_with_a_launcher_that_is_not_the_pods_init() {
    let volume = Volume::new();
    let mut husk = volume.husk_run(&[
        "--network",
        "none",
        "--pod-socket",
        volume.path("launch.sock").to_str().unwrap(),
    ]);
    let mut behind_shell = crate::jailer::wrapped(&[], r#"sleep 100000 & "$@" || wait"#, &husk);
    behind_shell.envs(
        husk.env("PATH", "/usr/bin:/bin")
            .get_envs()
            .map(|(name, value)| (name, value.unwrap())),
    );
    let mut pod = Pod::run(Netns::new(), &mut behind_shell);
    wait_until("the launcher's socket", || {
        volume.path("launch.sock").exists()
    });
    run(&mut jailer("--pod-socket", volume.path("launch.sock")));
    let vmm = running_vmm(&mut pod);
    let mut members = pod.cgroup.processes().into_iter().map(ProcessStatus);
    members
        .find(|process| process.read("comm") == "husk\n")
        .unwrap()
        .signal(Signal::KILL);
    wait_until("the VMM to end", || !vmm.is_alive());
    assert!(ProcessStatus(pod.pid).is_alive());
}

#[test]
fn husk_node_starts_one_vm_for_the_holder_of_a_secret_and_can_restart_under_it() {
    let (volume, node) = (Volume::new(), scratch());
    // The state that an earlier allocation has left. The cluster test has a real kubelet make it.
    shell(&format!(
        r"cd {}; mkdir -p dev kubelet/device-plugins state/secrets state/pods; printf 'husk-node secrets 1\n{SECRET}\n' >state/secrets/3",
        node.path().display()
    ));
    // A host with SELinux has given the folder a label.
    let (pods, label) = (node.path().join("state/pods"), "security.selinux");
    let host_label = b"system_u:object_r:var_lib_t:s0\0";
    rustix::fs::setxattr(&pods, label, host_label, rustix::fs::XattrFlags::empty()).unwrap();
    let start_node = || {
        let flags = [
            "--state-dir=state",
            "--kubelet-dir=kubelet",
            "--host-dev=dev",
            "--allow-software-kvm",
            "--allow-l1tf",
        ];
        let mut process = Process::spawn(
            Command::new(program("husk-node"))
                .current_dir(&node)
                .args(flags),
        );
        process.stderr.expect("offering 256 slots");
        process
    };
    let start_pod = |secret, name| {
        let mut husk = volume.husk_run(&["--network", "none", "--name", name]);
        Pod::run(
            Netns::new(),
            husk.env("HUSK_NODE_SOCKET", node.path().join("state/pods/node.sock"))
                .env("HUSK_SECRET", secret),
        )
    };

    let mut husk_node = start_node();
    assert!(
        node.path().join("dev/kvm").exists(),
        "the missing device is made from sysfs"
    );
    let mut context = [0; 64];
    rustix::fs::getxattr(&pods, label, &mut context).unwrap();
    assert!(context.starts_with(b"system_u:object_r:container_file_t:s0\0"));
    let mut stranger = start_pod("3.0000000000000000", "vm");
    assert_eq!(stranger.process.exit_code(), 125);
    assert_contains(
        &stranger.process.stderr.finish(),
        "does not know this secret",
    );

    let mut pod = start_pod(SECRET, "vm");
    running_vmm(&mut pod);
    husk_node.signal(Signal::KILL);
    husk_node.wait();
    assert!(!husk_node.stderr.finish().contains(SECRET));
    pod.process.send("date\n");
    pod.process.stdout.expect("date: ");
    let metrics = UnixStream::connect(node.path().join("state/metrics/3.sock")).unwrap();
    let metrics = std::io::read_to_string(metrics).unwrap();
    let value = |name: &str| -> f64 {
        let line = metrics.lines().find(|line| line.starts_with(name));
        line.unwrap().rsplit(' ').next().unwrap().parse().unwrap()
    };
    assert!(value("husk_vcpu_seconds_total") > 0.0, "{metrics}");
    let resident = value("husk_memory_resident_bytes");
    assert!(resident > 0.0 && resident < value("husk_memory_bytes"));

    // The slot is taken for as long as its VMM runs, even for a husk-node that did not start it.
    let husk_node = start_node();
    let mut second = start_pod(SECRET, "second");
    assert_eq!(second.process.exit_code(), 125);
    assert_contains(&second.process.stderr.finish(), "has a VM already");
    drop(husk_node);
    pod.kill();

    // A container that restarts while husk-node is away waits for it.
    let mut restarted = start_pod(SECRET, "vm");
    let _husk_node = start_node();
    running_vmm(&mut restarted);
}
