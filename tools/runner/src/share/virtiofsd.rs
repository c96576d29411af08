//! Starts virtiofsd, confined to one folder, with no more rights than this process has.

use std::io::{self, BufRead, BufReader, PipeReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, anyhow, bail};
use landlock::{
    ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus,
    path_beneath_rules,
};
use rustix::process::{getegid, geteuid};

use super::ShareHost;
use crate::locate;
use crate::text::sanitize;

const NEEDED: &str = "sharing a folder needs virtiofsd 1.13 or later";
/// What a program needs to start, and `/proc`, through which virtiofsd reopens its own files.
const SYSTEM_PATHS: [&str; 6] = [
    "/usr",
    "/bin",
    "/lib",
    "/lib64",
    "/etc/ld.so.cache",
    "/proc",
];
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// A guest can make it complain without end, so only this much of that is shown.
const MAX_LOG_LEN: u64 = 16 << 10;

/// What keeps virtiofsd in its folder. It always adds a seccomp filter of its own.
#[derive(Clone, Copy)]
enum Sandbox {
    /// It makes the folder its root, in namespaces of its own.
    Namespaces,
    /// For where namespaces are forbidden, as in a pod.
    Landlock,
}

/// Starts a server for `folder`, and gives the only connection that it will ever take.
pub fn start(folder: &Path, read_only: bool, host: &ShareHost) -> Result<UnixStream> {
    let program = (locate::helpers("virtiofsd").into_iter().next())
        .with_context(|| format!("{NEEDED}; install the package virtiofsd"))?;
    let server = Server {
        program: fs::canonicalize(program)?,
        folder,
        read_only,
        host,
    };
    // So much can forbid namespaces that only trying tells.
    (server.start(Sandbox::Namespaces)).or_else(|_| server.start(Sandbox::Landlock))
}

struct Server<'a> {
    program: PathBuf,
    folder: &'a Path,
    read_only: bool,
    host: &'a ShareHost,
}

impl Server<'_> {
    fn start(&self, sandbox: Sandbox) -> Result<UnixStream> {
        // It wants a listening socket. Ours is the first connection, and then nobody can find it.
        let path = self.host.private_folder.join("virtiofsd.sock");
        let listener = socket_path::bind(&path)?;
        let connection = socket_path::connect(&path);
        fs::remove_file(&path)?;
        let connection = connection?;

        let (log, log_writer) = io::pipe()?;
        let mut command = self.command(sandbox);
        command
            .stdin(OwnedFd::from(listener))
            .stdout(log_writer.try_clone()?)
            .stderr(log_writer);
        let mut child = self.spawn(command, sandbox)?;
        if let Err(error) = wait_until_serving(&connection) {
            let _ = child.kill();
            child.wait()?;
            let said = io::read_to_string(log.take(MAX_LOG_LEN)).unwrap_or_default();
            let cause = said.lines().next().map_or(error.to_string(), sanitize);
            let program = self.program.display();
            match cause.contains("argument") {
                true => bail!("{NEEDED}, and {program} says: {cause}"),
                false => bail!("{program} did not start: {cause}"),
            }
        }
        let folder = self.folder.to_owned();
        thread::spawn(move || follow(child, log, &folder));
        Ok(connection)
    }

    fn command(&self, sandbox: Sandbox) -> Command {
        let mut command = Command::new(&self.program);
        // In a group of its own it does not get the terminal's Ctrl-C, and outlasts the guest.
        command.env_clear().process_group(0);
        command.arg("--shared-dir").arg(self.folder).args([
            "--fd=0",
            "--log-level=error",
            match sandbox {
                Sandbox::Namespaces => "--sandbox=namespace",
                Sandbox::Landlock => "--sandbox=none",
            },
            // File handles need a capability that opens any file on the folder's file system.
            "--inode-file-handles=never",
            // A file that has gone since a snapshot must not keep its clones from starting.
            "--migration-on-error=guest-error",
        ]);
        command.args(self.read_only.then_some("--readonly"));
        if geteuid().is_root() {
            command.arg("--modcaps=-mknod:-setfcap");
            return command;
        }
        // A plain user can own files only as themselves. To the guest, those are root's.
        for (kind, own) in [("uid", geteuid().as_raw()), ("gid", getegid().as_raw())] {
            command.arg(format!(
                "--translate-{kind}=squash-guest:0:{own}:{}",
                u32::MAX
            ));
            command.arg(format!("--translate-{kind}=host:{own}:0:1"));
        }
        command
    }

    /// Consumes the command, and with it this process's copies of the child's descriptors.
    fn spawn(&self, mut command: Command, sandbox: Sandbox) -> Result<Child> {
        // Landlock binds one thread and what that starts, so it gets a thread of its own.
        let spawn = move || {
            if let Sandbox::Landlock = sandbox {
                self.restrict_thread()?;
            }
            let spawned = command.spawn();
            spawned.with_context(|| format!("cannot run {}", self.program.display()))
        };
        thread::scope(|scope| scope.spawn(spawn).join())
            .unwrap_or_else(|_| Err(anyhow!("cannot start virtiofsd")))
    }

    fn restrict_thread(&self) -> Result<()> {
        let (all, read) = (AccessFs::from_all(ABI::V5), AccessFs::from_read(ABI::V5));
        let devices = AccessFs::MakeBlock | AccessFs::MakeChar | AccessFs::IoctlDev;
        let in_folder = if self.read_only { read } else { all & !devices };
        // Its libraries may be beside it.
        let own_files = SYSTEM_PATHS
            .iter()
            .map(Path::new)
            .chain(self.program.parent());
        let status = (Ruleset::default().handle_access(all)?.create()?)
            .add_rules(path_beneath_rules(own_files, read))?
            .add_rules(path_beneath_rules([self.folder], in_folder))?
            .restrict_self()?;
        match status.ruleset {
            // By itself, virtiofsd keeps look-ups within its folder, but not the names that a
            // guest makes, renames or removes.
            RulesetStatus::NotEnforced if self.host.in_pod && self.read_only => log::warn!(
                "this kernel has no Landlock, so only the container and seccomp confine virtiofsd"
            ),
            RulesetStatus::NotEnforced => {
                bail!("virtiofsd cannot be confined: it gets neither namespaces nor Landlock here")
            }
            _ => {}
        }
        Ok(())
    }
}

/// Asks for the server's features, which changes nothing, and is answered once it is confined.
fn wait_until_serving(mut connection: &UnixStream) -> io::Result<()> {
    const GET_FEATURES: u32 = 1;
    const VERSION: u32 = 1;
    /// A header of three words, and 64 bits of features.
    const REPLY_LEN: usize = 20;
    connection.set_read_timeout(Some(START_TIMEOUT))?;
    connection.write_all(&[GET_FEATURES, VERSION, 0].map(u32::to_ne_bytes).concat())?;
    connection.read_exact(&mut [0; REPLY_LEN])?;
    connection.set_read_timeout(None)
}

/// Passes on what the server says, and reaps it when it ends.
fn follow(mut child: Child, mut log: PipeReader, folder: &Path) {
    let folder = folder.display();
    let lines = BufReader::new((&mut log).take(MAX_LOG_LEN)).split(b'\n');
    for line in lines.map_while(io::Result::ok) {
        let line = sanitize(&String::from_utf8_lossy(&line));
        log::warn!("virtiofsd of {folder}: {line}");
    }
    let _ = io::copy(&mut log, &mut io::sink());
    if let Some(status) = child.wait().ok().filter(|status| !status.success()) {
        log::error!("the guest has lost {folder}: its virtiofsd has ended ({status})");
    }
}
