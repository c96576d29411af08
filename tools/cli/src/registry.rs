//! Finds VMs by name.
//!
//! Each `husk run` has a folder of sockets, and holds a lock on a file in it. The kernel drops the
//! lock however the process ends, so a folder without one is stale, and its name is free.

use std::fmt::{self, Display};
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{Access, FlockOperation, access, fcntl_lock};
use rustix::io::Errno;
use rustix::process::{Flock, FlockType, fcntl_getlk, geteuid};
use serde::Serialize;
use spec::VmState;

use crate::api::Api;

pub const API_SOCKET: &str = "api.sock";
pub const CONSOLE_SOCKET: &str = "console.sock";
pub const VSOCK_SOCKET: &str = "vsock.sock";
const LOCK: &str = "lock";
/// Present once the guest has been asked to shut down.
const STOPPING: &str = "stopping";
const SYSTEM_FOLDER: &str = "/run/husk";
const CLEAR_UP: Duration = Duration::from_secs(30);
const STATE_TIMEOUT: Duration = Duration::from_secs(5);

/// Which VM a command is for.
#[derive(clap::Args)]
pub struct Target {
    /// The VM's name; not needed when only one is running, as in a pod
    #[arg(long, short, env = "HUSK_NAME", value_parser = parse_name)]
    pub name: Option<String>,
    /// The API socket of a VMM that `husk run` did not start
    #[arg(long, value_name = "PATH", env = "HUSK_API_SOCK")]
    api_sock: Option<PathBuf>,
}

pub fn parse_name(name: &str) -> Result<String, String> {
    spec::validate_id(name)
        .map(|()| name.into())
        .map_err(|invalid| invalid.problem)
}

impl Target {
    pub fn find(&self) -> Result<Vm> {
        if let Some(socket) = &self.api_sock {
            let name = socket.display().to_string();
            return Ok(Vm {
                name,
                api: Api::new(socket.clone()),
                folder: None,
            });
        }
        let mut running = list()?;
        let names = running
            .iter()
            .map(|vm| &*vm.name)
            .collect::<Vec<_>>()
            .join(", ");
        running.retain(|vm| self.name.as_ref().is_none_or(|name| *name == vm.name));
        match (running.pop(), &self.name) {
            (Some(vm), _) if running.is_empty() => Ok(vm),
            (Some(_), _) => bail!("several VMs are running ({names}); choose one with --name"),
            (None, None) => bail!("no VM is running"),
            (None, Some(name)) if names.is_empty() => bail!("no VM named {name} is running"),
            (None, Some(name)) => bail!("no VM named {name} is running; these are: {names}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Starting,
    Running,
    Paused,
    Stopping,
    NotAnswering,
}

impl Display for State {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(match self {
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Stopping => "shutting down",
            Self::NotAnswering => "not answering",
        })
    }
}

#[derive(Clone)]
pub struct Vm {
    pub name: String,
    pub api: Api,
    /// Absent unless `husk run` started the VM.
    folder: Option<PathBuf>,
}

impl Vm {
    fn at(root: &Path, name: &str) -> Self {
        let folder = root.join(name);
        Self {
            name: name.into(),
            api: Api::new(folder.join(API_SOCKET)),
            folder: Some(folder),
        }
    }

    pub fn file(&self, name: &str) -> Result<PathBuf> {
        let folder = self
            .folder
            .as_ref()
            .context("this works only for a VM that `husk run` started")?;
        Ok(folder.join(name))
    }

    fn lock(&self) -> Option<Flock> {
        let file = File::open(self.file(LOCK).ok()?).ok()?;
        fcntl_getlk(file, &FlockType::WriteLock.into()).ok()?
    }

    /// Whether its `husk run` is still there.
    pub fn is_held(&self) -> bool {
        self.lock().is_some()
    }

    /// For a VM that has been told to end. Afterwards its name and its disks can be used again.
    pub fn wait_until_released(&self) -> Result<()> {
        let start = Instant::now();
        while self.is_held() {
            ensure!(
                start.elapsed() < CLEAR_UP,
                "{} was told to stop, but its `husk run` is still there",
                self.name
            );
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    /// Of its `husk run`, if that is in this process's namespace.
    pub fn pid(&self) -> Option<i32> {
        Some(self.lock()?.pid?.as_raw_pid())
    }

    pub fn started(&self) -> Option<SystemTime> {
        fs::metadata(self.file(LOCK).ok()?).ok()?.modified().ok()
    }

    pub fn state(&self) -> State {
        let has = |name| self.file(name).is_ok_and(|path| path.exists());
        // The socket appears once a VMM is behind it.
        if self.folder.is_some() && !has(API_SOCKET) {
            return State::Starting;
        }
        match self.api.with_timeout(STATE_TIMEOUT).state() {
            Ok(VmState::NotStarted) => State::Starting,
            Ok(VmState::Paused) => State::Paused,
            _ if has(STOPPING) => State::Stopping,
            Ok(VmState::Running) => State::Running,
            Err(_) => State::NotAnswering,
        }
    }

    pub fn mark_stopping(&self) {
        // It only improves what others are told.
        let _ = self.file(STOPPING).map(File::create);
    }
}

pub fn list() -> Result<Vec<Vm>> {
    let root = root()?;
    let entries = match fs::read_dir(&root) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("cannot read {}", root.display()))?,
    };
    let vms = entries
        .flatten()
        .map(|entry| Vm::at(&root, &entry.file_name().to_string_lossy()));
    let mut vms: Vec<_> = vms.filter(Vm::is_held).collect();
    vms.sort_by(|first, second| first.name.cmp(&second.name));
    Ok(vms)
}

/// The folder that holds this user's VMs.
pub fn root() -> Result<PathBuf> {
    let variable = |name| {
        std::env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    if let Some(folder) = variable("HUSK_RUNTIME_DIR") {
        return Ok(folder);
    }
    let is_writable = |path: &Path| access(path, Access::WRITE_OK).is_ok();
    if is_writable(SYSTEM_FOLDER.as_ref()) || geteuid().is_root() {
        return Ok(SYSTEM_FOLDER.into());
    }
    if let Some(folder) = variable("XDG_RUNTIME_DIR").filter(|folder| is_writable(folder)) {
        return Ok(folder.join("husk"));
    }
    let uid = geteuid().as_raw();
    let folder = PathBuf::from(format!("/tmp/husk-{uid}"));
    // Made before it is checked, so that nobody can slip one in afterwards.
    let _ = DirBuilder::new().mode(0o700).create(&folder);
    let is_private = |found: fs::Metadata| found.uid() == uid && found.mode() & 0o077 == 0;
    ensure!(
        fs::symlink_metadata(&folder).is_ok_and(is_private),
        "{} is not a private folder of yours; set HUSK_RUNTIME_DIR to one",
        folder.display()
    );
    Ok(folder)
}

/// A name, and the folder that goes with it. Dropping it removes the folder.
pub struct Claim {
    pub vm: Vm,
    pub folder: PathBuf,
    _lock: File,
}

impl Claim {
    pub fn exactly(name: &str) -> Result<Self> {
        Self::attempt(name)?.map_err(|holder| {
            let pid = holder
                .pid()
                .map(|pid| format!(" (process {pid})"))
                .unwrap_or_default();
            anyhow!(
                "a VM named {name} is there already{pid}, and it is {}",
                holder.state()
            )
        })
    }

    /// The first that is free of `stem`, `stem-2`, `stem-3` and so on.
    pub fn like(stem: &str) -> Result<Self> {
        let mut name = stem.to_owned();
        let mut number = 1;
        loop {
            if let Ok(claim) = Self::attempt(&name)? {
                return Ok(claim);
            }
            number += 1;
            name = format!("{stem}-{number}");
        }
    }

    /// The inner error is the VM that has the name.
    fn attempt(name: &str) -> Result<Result<Self, Vm>> {
        let root = root()?;
        let (vm, folder) = (Vm::at(&root, name), root.join(name));
        let lock = lock(&folder).with_context(|| {
            format!(
                "cannot use {}; set HUSK_RUNTIME_DIR to a folder you can write",
                folder.display()
            )
        })?;
        let Some(lock) = lock else { return Ok(Err(vm)) };
        let claim = Self {
            vm,
            folder,
            _lock: lock,
        };
        clear(&claim.folder)?;
        Ok(Ok(claim))
    }

    pub fn listen(&self, name: &str) -> Result<UnixListener> {
        let path = self.folder.join(name);
        with_short_path(&path, |path| UnixListener::bind(path))
            .with_context(|| format!("cannot listen on {}", path.display()))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        release(&self.folder);
    }
}

/// Removes a claimed folder. The lock goes last, so a successor loses nothing of its own.
pub fn release(folder: &Path) {
    let _ = clear(folder)
        .and_then(|()| fs::remove_file(folder.join(LOCK)))
        .and_then(|()| fs::remove_dir(folder));
}

fn lock(folder: &Path) -> io::Result<Option<File>> {
    let path = folder.join(LOCK);
    // The last holder may be removing the folder at this moment.
    for _ in 0..100 {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)?;
        // What a folder without a lock holds is someone's own, and must not be cleared.
        if fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some()) && !path.exists()
        {
            continue;
        }
        let file = match File::options().append(true).create(true).open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            file => file?,
        };
        match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::AGAIN | Errno::ACCESS) => return Ok(None),
            locked => locked?,
        }
        if file.metadata()?.nlink() > 0 {
            file.set_modified(SystemTime::now())?;
            return Ok(Some(file));
        }
    }
    Err(ErrorKind::DirectoryNotEmpty.into())
}

/// Removes everything but the lock.
fn clear(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            fs::remove_dir_all(entry.path())?;
        } else if entry.file_name() != LOCK {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

/// A socket's address holds 107 bytes. A longer path is reached through its folder's descriptor.
pub fn with_short_path<T>(path: &Path, work: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match (path.parent(), path.file_name()) {
        (Some(folder), Some(name)) if path.as_os_str().len() > 107 => {
            let folder = File::open(folder)?;
            work(&Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name))
        }
        _ => work(path),
    }
}
