//! A VMM under test, with or without the jailer.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::chown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    Api, Netns, Process, ProcessStatus, fixture, program, run, scratch, shell, test_guest,
    wait_for, wait_timeout, wait_until,
};

/// The user and group of a jailed VMM.
pub const JAIL_USER: u32 = 107;

/// How the VM's virtio devices are attached.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Transport {
    #[default]
    Mmio,
    Pci,
}

impl Transport {
    pub const BOTH: [Self; 2] = [Self::Mmio, Self::Pci];
}

/// A builder of a [`Vmm`]: its flags, its jailer and its network namespace.
#[derive(Default)]
pub struct Launch<'a> {
    /// The `husk-vmm` to run, unless it is the one under test.
    program: Option<PathBuf>,
    args: Vec<OsString>,
    jailer_args: Option<Vec<OsString>>,
    netns: Option<&'a Netns>,
    stdout: Option<Stdio>,
}

impl<'a> Launch<'a> {
    pub fn new(transport: Transport) -> Self {
        Self::default().args((transport == Transport::Pci).then_some("--enable-pci"))
    }

    /// Runs another build of `husk-vmm`.
    pub fn program(mut self, program: PathBuf) -> Self {
        self.program = Some(program);
        self
    }

    /// Adds flags for the VMM.
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.args
            .extend(args.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    /// Goes through the jailer, with these flags beside the id, the user and the folders.
    pub fn jailed(mut self, args: &[&str]) -> Self {
        self.jailer_args = Some(args.iter().map(Into::into).collect());
        self
    }

    pub fn netns(mut self, netns: &'a Netns) -> Self {
        self.netns = Some(netns);
        self
    }

    /// Sends the serial port's output there, and not to the harness.
    pub fn stdout(mut self, stdout: impl Into<Stdio>) -> Self {
        self.stdout = Some(stdout.into());
        self
    }

    /// Starts the VMM, and waits until its API answers.
    #[track_caller]
    pub fn spawn(self) -> Vmm {
        let scratch = scratch();
        let jailed = self.jailer_args.is_some();
        let vmm = self.program.unwrap_or_else(|| program("husk-vmm"));
        let (mut command, folder) = match self.jailer_args {
            None => (Command::new(vmm), scratch.path().into()),
            Some(args) => {
                let (mut jailer, user) =
                    (Command::new(program("husk-jailer")), JAIL_USER.to_string());
                jailer
                    .args([
                        "--id",
                        "test",
                        "--uid",
                        &user,
                        "--gid",
                        &user,
                        "--exec-file",
                    ])
                    .arg(vmm);
                jailer
                    .arg("--chroot-base-dir")
                    .arg(scratch.path())
                    .args(args)
                    .arg("--");
                (jailer, scratch.path().join("husk-vmm/test/root"))
            }
        };
        command
            .current_dir(scratch.path())
            .args(["--api-sock", "api.sock"])
            .args(self.args);
        let spawn =
            || Process::spawn_with_stdout(&mut command, self.stdout.unwrap_or(Stdio::piped()));
        let mut process = match self.netns {
            Some(netns) => netns.enter(spawn),
            None => spawn(),
        };

        let api = Api {
            socket: folder.join("api.sock"),
        };
        wait_until("the API socket", || {
            assert!(
                process
                    .status()
                    .is_none_or(|status| jailed && status.success()),
                "the VMM did not start: {}",
                process.stderr.finish()
            );
            UnixStream::connect(&api.socket).is_ok()
        });
        api.get("/");
        let from_file = || {
            fs::read_to_string(folder.join("husk-vmm.pid"))
                .ok()?
                .parse()
                .ok()
        };
        let pid = if jailed {
            wait_for("the pid file", from_file)
        } else {
            process.id()
        };
        Vmm {
            process,
            pid,
            api,
            folder,
            jailed,
            _scratch: scratch,
        }
    }
}

/// A running VMM. It is killed when dropped.
pub struct Vmm {
    /// The VMM or its jailer. Its standard input and output are the serial port.
    pub process: Process,
    pub pid: u32,
    pub api: Api,
    /// The VMM's working folder, against which it resolves relative paths.
    pub folder: PathBuf,
    jailed: bool,
    _scratch: TempDir,
}

impl Vmm {
    /// An MMIO VMM with no jail.
    #[track_caller]
    pub fn spawn() -> Self {
        Launch::default().spawn()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// Makes a file in the VMM's folder, which it may write.
    pub fn write(&self, name: &str, bytes: &[u8]) {
        fs::write(self.path(name), bytes).unwrap();
        self.chown_to_vmm(name);
    }

    /// Copies a file to the VMM's folder, where it may write it.
    pub fn copy(&self, name: &str, from: &Path) {
        run(Command::new("cp").arg(from).arg(self.path(name)));
        self.chown_to_vmm(name);
    }

    /// Makes a file of the host's readable by the VMM, and returns the path that the VMM must use.
    /// For a jailed VMM that takes a copy.
    pub fn share(&self, file: &Path) -> String {
        if !self.jailed {
            return file.to_str().unwrap().into();
        }
        let name = file.file_name().unwrap().to_str().unwrap();
        self.copy(name, file);
        name.into()
    }

    /// Listens on a socket in the VMM's folder, to which it may connect.
    pub fn listen(&self, name: &str) -> UnixListener {
        let listener = UnixListener::bind(self.path(name)).unwrap();
        self.chown_to_vmm(name);
        listener
    }

    /// Connects to a socket on which the VMM listens.
    #[track_caller]
    pub fn connect(&self, name: &str) -> UnixStream {
        let stream = UnixStream::connect(self.path(name)).unwrap();
        stream.set_read_timeout(Some(wait_timeout())).unwrap();
        stream.set_write_timeout(Some(wait_timeout())).unwrap();
        stream
    }

    /// Opens a stream to a guest's port, through the vsock socket `name`. It is `None` if the guest
    /// refuses.
    #[track_caller]
    pub fn connect_vsock(&self, name: &str, port: u32) -> Option<UnixStream> {
        let mut stream = self.connect(name);
        stream
            .write_all(format!("CONNECT {port}\n").as_bytes())
            .unwrap();
        let mut line = Vec::new();
        while line.last() != Some(&b'\n') {
            let mut byte = [0];
            stream.read_exact(&mut byte).ok()?;
            line.extend(byte);
        }
        assert!(
            line.starts_with(b"OK "),
            "the answer to CONNECT is {:?}",
            String::from_utf8_lossy(&line)
        );
        Some(stream)
    }

    /// Adds the file `name`, in the VMM's folder, as a drive. `fields` are added to the request.
    #[track_caller]
    pub fn add_drive(&self, id: &str, name: &str, fields: Value) {
        let mut drive = json!({"drive_id": id, "path_on_host": name, "is_root_device": false, "is_read_only": false});
        drive
            .as_object_mut()
            .unwrap()
            .extend(fields.as_object().cloned().unwrap_or_default());
        self.api.put(&format!("/drives/{id}"), drive);
    }

    /// The interfaces that the jailer's `--network` has set up.
    pub fn lent_interfaces(&self) -> Vec<Value> {
        let description: Value =
            serde_json::from_slice(&fs::read(self.path("network.json")).unwrap()).unwrap();
        description["interfaces"].as_array().unwrap().clone()
    }

    /// Adds each of [`Self::lent_interfaces`] to the VM.
    #[track_caller]
    pub fn add_lent_interfaces(&self) {
        for lent in self.lent_interfaces() {
            let name = lent["name"].as_str().unwrap();
            let interface = json!({"iface_id": name, "host_dev_name": name, "guest_mac": lent["mac"], "vhost_net": lent["vhost"], "num_queue_pairs": lent["queue_pairs"]});
            self.api
                .put(&format!("/network-interfaces/{name}"), interface);
        }
    }

    /// Starts the bare-metal guest on space-separated `commands`, which `tests/guest` lists.
    #[track_caller]
    pub fn boot_guest(&self, commands: &str) {
        let words: Vec<_> = commands
            .split_whitespace()
            .map(|command| format!("do={command}"))
            .collect();
        let boot_args = format!("console=ttyS0 {}", words.join(" "));
        self.api.put(
            "/boot-source",
            json!({"kernel_image_path": self.share(&test_guest()), "boot_args": boot_args}),
        );
        self.api.action("InstanceStart");
    }

    /// Waits for the bare-metal guest's next line from the command `name`, and returns the result.
    #[track_caller]
    pub fn result(&mut self, name: &str) -> String {
        self.process.stdout.line_after(&format!("{name}: "))
    }

    /// Boots the small Linux kernel on a copy of the busybox disk, `root.ext4`, and waits for its
    /// shell.
    #[track_caller]
    pub fn boot_linux(&mut self, more_args: &str) {
        self.copy("root.ext4", &fixture("busybox/root.ext4"));
        self.add_drive(
            "root",
            "root.ext4",
            json!({"is_root_device": true, "cache_type": "Writeback"}),
        );
        self.boot_kernel(&fixture("small-kernel/vmlinux"), None, more_args);
    }

    /// Boots Debian's kernel with the busybox initramfs, and waits for its shell.
    #[track_caller]
    pub fn boot_stock_kernel(&mut self, more_args: &str) {
        self.api
            .patch("/machine-config", json!({"mem_size_mib": 256}));
        let (kernel, initrd) = (
            fixture("stock-kernel/vmlinux"),
            fixture("busybox/initramfs.cpio"),
        );
        self.boot_kernel(
            &kernel,
            Some(&initrd),
            &format!("cryptomgr.notests {more_args}"),
        );
    }

    /// Adds a drive that holds a tar archive of Debian's modules with these names.
    pub fn add_modules_drive(&self, folder: &Path, modules: &str) {
        shell(&format!(
            "cd {}; for module in {modules}; do
               xz -dc $(find {}/ -name $module.ko.xz) >$module.ko; done; tar -cf modules *.ko",
            folder.display(),
            fixture("stock-kernel/modules").display()
        ));
        let archive = folder.join("modules");
        self.add_drive(
            "modules",
            archive.to_str().unwrap(),
            json!({"is_read_only": true}),
        );
    }

    /// Boots a Linux kernel into the fixtures' init, and waits for its shell.
    #[track_caller]
    pub fn boot_kernel(&mut self, kernel: &Path, initrd: Option<&Path>, more_args: &str) {
        let boot_args = format!("console=ttyS0 quiet panic=-1 {more_args}");
        let initrd = initrd.map(|initrd| self.share(initrd));
        self.api.put("/boot-source", json!({"kernel_image_path": self.share(kernel), "initrd_path": initrd, "boot_args": boot_args}));
        self.api.action("InstanceStart");
        self.process.stdout.expect("guest: ready");
        self.process.stdout.expect("\n");
    }

    /// Runs a script in a Linux guest's serial shell. It must succeed at every command.
    #[track_caller]
    pub fn shell(&mut self, script: &str) -> String {
        self.start_script(script);
        self.finish_script()
    }

    /// Starts a script as [`Self::shell`] does, but does not wait for it, so that the test can act
    /// as its peer meanwhile.
    pub fn start_script(&mut self, script: &str) {
        self.process.send(&format!(
            "(set -e\n{script}\n) </dev/null; echo \"[exit $?]\"\n"
        ));
    }

    /// Waits for the script that [`Self::start_script`] started, and returns its output.
    #[track_caller]
    pub fn finish_script(&mut self) -> String {
        let output = self.process.stdout.expect("[exit ");
        assert_eq!(
            self.process.stdout.expect("]"),
            "0",
            "the guest's script failed:\n{output}"
        );
        output.trim().into()
    }

    /// Moves the VM to a new VMM on PCI. `prepare` can change its configuration, which starts as a
    /// copy of this one's, and make its files.
    #[track_caller]
    pub fn migrate(&mut self, copy_drives: &[&str], prepare: impl FnOnce(&Self, &mut Value)) {
        let (target, mut config) = (
            Launch::new(Transport::Pci).spawn(),
            self.api.get("/vm/config"),
        );
        prepare(&target, &mut config);
        target.api.put("/vm/config", config);
        let link = target.path("link");
        let receive = json!({"connection": link, "copy_drives": copy_drives});
        let send = json!({"connection": link, "max_downtime_ms": 10_000});
        for (side, route, body) in [(&target, "receive", receive), (&*self, "send", send)] {
            let response = side
                .api
                .request("PUT", &format!("/migration/{route}"), body);
            assert_eq!(response.status, 200, "{response:?}");
        }
        let status = wait_for("the migration", || {
            let status = target.api.get("/migration");
            (status["phase"] == "completed" || !status["error"].is_null()).then_some(status)
        });
        assert_eq!(status["phase"], "completed", "{status}");
        assert_eq!(self.process.exit_code(), 0);
        *self = target;
    }

    /// What KVM adds to the host's TSC for each vCPU. It needs debugfs.
    pub fn tsc_offsets(&self) -> Vec<i64> {
        let files = format!(
            "/sys/kernel/debug/kvm/{}-*/vcpu*/tsc-offset",
            self.process.id()
        );
        let offsets = shell(&format!("cat {files}"));
        offsets.lines().map(|line| line.parse().unwrap()).collect()
    }

    pub fn status(&self) -> ProcessStatus {
        ProcessStatus(self.pid)
    }

    fn chown_to_vmm(&self, name: &str) {
        if self.jailed {
            chown(self.path(name), Some(JAIL_USER), Some(JAIL_USER)).unwrap();
        }
    }
}

impl Drop for Vmm {
    fn drop(&mut self) {
        // The VMM may have ended and its process id been reused. Only the VMM has the jail as its
        // root.
        let identity = |path: PathBuf| {
            rustix::fs::stat(path)
                .ok()
                .map(|folder| (folder.st_dev, folder.st_ino))
        };
        if self.jailed
            && identity(format!("/proc/{}/root", self.pid).into())
                .is_some_and(|root| Some(root) == identity(self.folder.clone()))
        {
            self.status().signal(Signal::KILL);
        }
    }
}
