//! The jail, and the flags that the jailer shares with Firecracker's.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use husk_tests::*;
use rustix::process::Signal;

/// A base folder for jails, for tests that need the jailer's command line in their own hands.
pub struct Base {
    pub folder: TempDir,
    pub vmm: PathBuf,
}

impl Base {
    pub fn new() -> Self {
        Self {
            folder: scratch(),
            vmm: program("husk-vmm"),
        }
    }

    pub fn jailer(&self, args: &[&str]) -> Command {
        let mut jailer = Command::new(program("husk-jailer"));
        jailer
            .args([
                "--id",
                "vm-1",
                "--uid",
                "107",
                "--gid",
                "107",
                "--exec-file",
            ])
            .arg(&self.vmm);
        jailer
            .arg("--chroot-base-dir")
            .arg(self.folder.path().join("new/base"))
            .args(args);
        jailer
    }

    pub fn root(&self) -> PathBuf {
        self.folder
            .path()
            .join("new/base")
            .join(self.vmm.file_name().unwrap())
            .join("vm-1/root")
    }

    /// Starts the jailer, and waits for the API on the default socket.
    pub fn start(&self, jailer: &mut Command) -> (Process, ProcessStatus) {
        let mut process = Process::spawn(jailer);
        wait_until("the API", || {
            assert!(process.status().is_none_or(|status| status.success()));
            UnixStream::connect(self.root().join("run/firecracker.socket")).is_ok()
        });
        // Only an answer shows that the VMM has confined itself.
        Api {
            socket: self.root().join("run/firecracker.socket"),
        }
        .get("/");
        let pid_file = self
            .root()
            .join(format!("{}.pid", self.vmm.file_name().unwrap().display()));
        (
            process,
            ProcessStatus(wait_for("the pid file", || {
                fs::read_to_string(&pid_file).ok()?.parse().ok()
            })),
        )
    }
}

/// Runs a jailer that must fail, and returns its message.
#[track_caller]
pub fn refusal(jailer: &mut Command) -> String {
    let mut process = Process::spawn(jailer);
    assert_eq!(process.exit_code(), 1);
    process.stderr.finish()
}

/// `command`, run by a shell script as `"$@"`.
pub fn wrapped(prefix: &[&str], script: &str, command: &Command) -> Command {
    let mut wrapper = Command::new("env");
    wrapper
        .args(prefix)
        .args(["sh", "-ec", script, "wrapper"])
        .arg(command.get_program())
        .args(command.get_args());
    wrapper
}

#[test]
fn a_jailed_vm_runs_and_its_status_is_the_jailers() {
    let mut vmm = Launch::default().jailed(&[]).spawn();
    assert_eq!(vmm.pid, vmm.process.id());
    assert_eq!(vmm.api.get("/")["id"], "test");
    vmm.write("disk", &[0; 512]);
    vmm.add_drive("disk", "/disk", json!({}));
    vmm.boot_guest("block-write:0:0:1:0 pvpanic");
    assert_eq!(vmm.result("block-write"), "ok");
    assert_eq!(vmm.process.exit_code(), 3);
}

#[test]
fn the_vmm_has_no_privilege_and_nothing_of_its_callers() {
    let base = Base::new();
    let script = r#"umask 077; exec 7</etc/passwd; exec setpriv --groups 4,5 --inh-caps +net_admin --ambient-caps +net_admin "$@""#;
    let (_jailer, vmm) = base.start(&mut wrapped(&["LEAK=1"], script, &base.jailer(&[])));
    vmm.assert_unprivileged(107);
    assert_eq!(vmm.field("Groups"), "");
    assert_eq!(vmm.read("environ"), "");
    let is_stray = |fd: &String| {
        fs::read_link(format!("/proc/{}/fd/{fd}", vmm.0)).is_ok_and(|target| target.is_absolute())
    };
    assert_eq!(vmm.list("fd").into_iter().find(is_stray), None);

    // Beside the root itself there are only the program's own files, and none can be written.
    for mount in vmm
        .read("mountinfo")
        .lines()
        .map(|line| line.split(' ').collect::<Vec<_>>())
    {
        let (point, options) = (mount[4], mount[5]);
        assert!(
            point == "/"
                || ((point == "/husk-vmm" || point.contains(".so")) && options.starts_with("ro,")),
            "{mount:?}"
        );
    }
    assert!(vmm.list("root").iter().all(|name| {
        [
            "dev",
            "run",
            "lib",
            "lib64",
            "usr",
            "husk-vmm",
            "husk-vmm.pid",
        ]
        .contains(&&**name)
    }));
    for device in ["dev/kvm", "dev/net/tun", "dev/urandom"] {
        let node = fs::metadata(base.root().join(device)).unwrap();
        assert!(
            node.file_type().is_char_device() && node.uid() == 107,
            "{device}"
        );
    }
}

#[test]
fn a_jailed_vmm_opens_nothing_but_what_it_was_given() {
    let outside = scratch();
    let secret = outside.path().join("secret");
    fs::write(&secret, [1; 512]).unwrap();
    fs::set_permissions(outside.path(), Permissions::from_mode(0o777)).unwrap();
    let vmm = Launch::default().jailed(&[]).spawn();
    symlink(&secret, vmm.path("link")).unwrap();
    let open = |path: &str| {
        let drive = json!({"drive_id": "d", "is_root_device": false, "is_read_only": true, "path_on_host": path});
        vmm.api.request("PUT", "/drives/d", drive)
    };
    let secret = secret.display();
    for path in [
        format!("{secret}"),
        format!("../../../../../../..{secret}"),
        format!("/proc/1/root{secret}"),
        "link".into(),
    ] {
        assert_contains(&open(&path).body, "No such file");
    }
    let log = json!({"log_path": outside.path().join("log")});
    assert_contains(&vmm.api.request("PUT", "/logger", log).body, "No such file");
    vmm.write("given", &[0; 512]);
    assert_eq!(open("given").status, 204);
}

#[test]
fn a_static_program_needs_nothing_else_in_its_root() {
    // Busybox is static, and under the name `echo` prints the arguments that a VMM would get.
    let mut base = Base::new();
    base.vmm = base.folder.path().join("echo");
    fs::copy(fixture("busybox/root/bin/busybox"), &base.vmm).unwrap();
    for mode in [0o755, 0o700] {
        fs::set_permissions(&base.vmm, Permissions::from_mode(mode)).unwrap();
        let arguments = run(&mut base.jailer(&["--", "--no-api", "two words"]));
        assert!(
            arguments.starts_with("--id vm-1 --start-time-us ")
                && arguments.ends_with(" --no-api two words"),
            "{arguments}"
        );
        assert_eq!(
            run(Command::new("ls").arg(base.root())),
            "dev\necho\necho.pid\nrun"
        );
        assert_eq!(fs::metadata(&base.vmm).unwrap().uid(), 0);
    }
}

#[test]
fn links_planted_in_a_jail_lead_nowhere() {
    let base = Base::new();
    let outside = base.folder.path().join("outside");
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("file"), "precious").unwrap();
    fs::create_dir_all(base.root()).unwrap();
    for name in ["dev", "run", "lib", "lib64"] {
        symlink(&outside, base.root().join(name)).unwrap();
    }
    symlink(outside.join("file"), base.root().join("husk-vmm")).unwrap();
    fs::hard_link(outside.join("file"), base.root().join("husk-vmm.pid")).unwrap();

    let _running = base.start(&mut base.jailer(&[]));
    assert_eq!(
        run(Command::new("find")
            .arg(&outside)
            .args(["-printf", "%f:%U "])),
        "outside:0 file:0"
    );
    assert_eq!(
        fs::read_to_string(outside.join("file")).unwrap(),
        "precious"
    );
}

#[test]
fn a_jail_is_left_alone_while_it_runs_and_can_be_used_again_after() {
    let base = Base::new();
    let (mut first, _) = base.start(&mut base.jailer(&[]));
    for args in [&[][..], &["--cleanup"]] {
        assert_contains(
            &refusal(&mut base.jailer(args)),
            &format!("runs as process {}", first.id()),
        );
    }
    first.signal(Signal::KILL);
    first.wait();
    drop(base.start(&mut base.jailer(&[])));

    for _ in 0..2 {
        run(&mut base.jailer(&["--cleanup"]));
        assert!(!base.root().parent().unwrap().exists());
    }
    base.start(&mut base.jailer(&[]));
}

#[test]
fn cleaning_up_spares_what_is_mounted_in_the_jail() {
    let base = Base::new();
    let (volume, point) = (scratch(), base.root().join("my volume"));
    fs::write(volume.path().join("disk"), "precious").unwrap();
    fs::create_dir_all(&point).unwrap();
    let script = format!(
        r#"mount --bind '{}' '{}'; exec "$@""#,
        volume.path().display(),
        point.display()
    );
    assert_contains(
        &refusal(&mut wrapped(
            &["unshare", "--mount"],
            &script,
            &base.jailer(&["--cleanup"]),
        )),
        "mounted on",
    );
    assert!(volume.path().join("disk").exists());
}

#[test]
fn the_node_may_be_read_only_and_the_jail_on_a_nodev_file_system() {
    let base = Base::new();
    let script = format!(
        r#"mount --bind {0} {0}; mount -o remount,bind,nodev,noexec {0}; mount -o remount,bind,ro /; exec "$@""#,
        base.folder.path().display()
    );
    let _running = base.start(&mut wrapped(
        &["unshare", "--mount"],
        &script,
        &base.jailer(&[]),
    ));
    fs::copy(test_guest(), base.root().join("guest")).unwrap();
    let api = Api {
        socket: base.root().join("run/firecracker.socket"),
    };
    api.put(
        "/boot-source",
        json!({"kernel_image_path": "guest", "boot_args": "do=spin"}),
    );
    api.action("InstanceStart");
}

#[test]
fn the_vmm_joins_a_network_namespace_and_can_open_its_taps() {
    let netns = Netns::new();
    netns.add_tap("tap0", "10.0.0.1/24");
    let mut vmm = Launch::default()
        .jailed(&["--netns", netns.path().to_str().unwrap()])
        .spawn();
    assert_eq!(
        Path::new(&vmm.status().link("ns/net")),
        fs::read_link(netns.path()).unwrap()
    );
    vmm.api.put(
        "/network-interfaces/eth0",
        json!({"iface_id": "eth0", "host_dev_name": "tap0"}),
    );
    vmm.boot_guest("net-echo:1");
    assert_contains(&vmm.result("net-echo"), "listening");
}

#[test]
fn a_daemon_has_its_own_session_and_no_streams() {
    let mut vmm = Launch::default().jailed(&["--daemonize"]).spawn();
    assert_eq!(vmm.process.exit_code(), 0);
    assert_eq!(vmm.process.stdout.finish(), "");
    assert_eq!(
        ["fd/0", "fd/1", "fd/2"].map(|fd| vmm.status().link(fd)),
        ["/dev/null"; 3]
    );
    assert_ne!(
        vmm.status().field("NSsid"),
        ProcessStatus(std::process::id()).field("NSsid")
    );
}

#[test]
fn in_a_new_pid_namespace_the_vmm_is_process_1() {
    for args in [&["--new-pid-ns"][..], &["--new-pid-ns", "--daemonize"]] {
        let mut vmm = Launch::default().jailed(args).spawn();
        assert_eq!(vmm.process.exit_code(), 0);
        assert_eq!(vmm.status().field("NSpid"), format!("{} 1", vmm.pid));
    }
}

#[test]
fn resource_limits_apply() {
    let limit = |vmm: &Vmm, name| {
        vmm.status()
            .read("limits")
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .unwrap()
            .split_whitespace()
            .take(2)
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(
        limit(&Launch::default().jailed(&[]).spawn(), "Max open files"),
        "2048 2048"
    );
    let vmm = Launch::default()
        .jailed(&[
            "--resource-limit",
            "no-file=300",
            "--resource-limit",
            "fsize=4096",
        ])
        .spawn();
    assert_eq!(limit(&vmm, "Max open files"), "300 300");
    assert_eq!(limit(&vmm, "Max file size"), "4096 4096");
}

#[test]
fn the_vm_gets_a_cgroup_of_its_own_that_goes_with_the_jail() {
    let (parent, base) = (Cgroup::new(), Base::new());
    let v1 = parent
        .folders
        .iter()
        .find(|folder| folder.starts_with("/sys/fs/cgroup/pids"));
    let (version, folder) = v1.map_or(("2", &parent.folders[0]), |folder| ("1", folder));
    let flags = [
        "--cgroup-version",
        version,
        "--parent-cgroup",
        &parent.name,
        "--cgroup",
    ];
    assert_contains(
        &refusal(base.jailer(&flags).arg("pids.max=many")),
        "cannot set pids.max=many",
    );

    let (jailer, vmm) = base.start(base.jailer(&flags).arg("pids.max=77"));
    assert_contains(&vmm.read("cgroup"), &format!(":/{}/vm-1\n", parent.name));
    assert_eq!(
        fs::read_to_string(folder.join("vm-1/pids.max")).unwrap(),
        "77\n"
    );
    drop(jailer);
    run(&mut base.jailer(&["--cleanup"]));
    assert!(!folder.join("vm-1").exists());
}

#[test]
fn with_version_2_and_no_settings_the_parent_cgroup_is_joined() {
    let parent = Cgroup::new();
    let vmm = Launch::default()
        .jailed(&["--cgroup-version", "2", "--parent-cgroup", &parent.name])
        .spawn();
    assert_contains(
        &vmm.status().read("cgroup"),
        &format!("0::/{}\n", parent.name),
    );
}

#[test]
fn a_failed_step_is_named_and_nothing_is_launched() {
    let mut base = Base::new();
    for (args, cause) in [
        (
            &["--netns", "/no/such"][..],
            "cannot enter the network namespace /no/such",
        ),
        (
            &["--netns", "/dev/null"],
            "cannot enter the network namespace /dev/null",
        ),
        (
            &["--pod-pid", "2147483647"],
            "there is no process 2147483647",
        ),
        (&["--cgroup", "nonesuch.max=1"], "nonesuch controller"),
        (&["--cgroup", "../cpu.max=1"], "such as cpuset.cpus=0"),
        (&["--parent-cgroup", "../up"], "relative path"),
        (&["--cgroup-version", "3"], "--cgroup-version"),
        (&["--resource-limit", "stack=1"], "fsize=BYTES"),
        (
            &["--resource-limit", "no-file=99999999999", "--daemonize"],
            "cannot set the no-file limit",
        ),
        (&["--proc", "/etc"], "hostPID"),
    ] {
        assert_contains(&refusal(&mut base.jailer(args)), cause);
        assert!(!base.root().join("run/firecracker.socket").exists());
    }
    for (vmm, cause) in [
        ("/no/such", "cannot find the VMM"),
        ("/etc", "not a file"),
        ("/etc/passwd", "not a 64-bit ELF"),
    ] {
        base.vmm = vmm.into();
        assert_contains(&refusal(&mut base.jailer(&[])), cause);
    }
    let bad_id = [
        "--id",
        "../x",
        "--uid",
        "1",
        "--gid",
        "1",
        "--exec-file",
        "x",
    ];
    assert_contains(
        &refusal(Command::new(program("husk-jailer")).args(bad_id)),
        "letters, digits and hyphens",
    );
    let without_privilege = r#"exec setpriv --bounding-set -sys_admin "$@""#;
    assert_contains(
        &refusal(&mut wrapped(&[], without_privilege, &base.jailer(&[]))),
        "CAP_SYS_ADMIN",
    );
}

#[test]
fn under_firecrackers_name_the_version_has_its_form() {
    let folder = scratch();
    symlink(program("husk-jailer"), folder.path().join("jailer")).unwrap();
    assert!(
        run(Command::new(folder.path().join("jailer")).arg("--version")).starts_with("Jailer v1.")
    );
    assert!(run(Command::new(program("husk-jailer")).arg("--version")).starts_with("husk-jailer "));
}

#[test]
fn a_link_named_firecracker_keeps_firecrackers_paths() {
    let mut base = Base::new();
    base.vmm = base.folder.path().join("firecracker");
    symlink(program("husk-vmm"), &base.vmm).unwrap();
    let (_jailer, vmm) = base.start(&mut base.jailer(&[]));
    assert!(base.root().ends_with("firecracker/vm-1/root"));
    assert!(vmm.read("cmdline").starts_with("/firecracker\0"));
}
