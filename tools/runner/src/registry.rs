//! Finds VMs by name.
//!
//! Each `husk run` has a folder of sockets, and holds a lock on a file in it. The kernel drops the
//! lock however the process ends, so a folder without one is stale, and its name is free.

use std::fmt::{self, Display};
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use client::Client;
use rustix::fs::{Access, FlockOperation, access, fcntl_lock};
use rustix::io::Errno;
use rustix::process::{Flock, FlockType, fcntl_getlk, geteuid};
use serde::Serialize;
use spec::{MigrationStatus, VmState};

/// The sockets in a VM's folder.
pub const API_SOCKET: &str = "api.sock";
pub const CONSOLE_SOCKET: &str = "console.sock";
pub const VNC_SOCKET: &str = "vnc.sock";
pub const VSOCK_SOCKET: &str = "vsock.sock";
const LOCK_FILE: &str = "lock";
/// Present once the guest has been asked to shut down.
const STOPPING_FILE: &str = "stopping";
/// Present until the guest has its network and its folders, if it is certain to have an agent.
const SETTING_UP_FILE: &str = "setting-up";
/// No VM can have this name. It ends in the version of the records' format.
const RECORDS_FOLDER: &str = ".records-1";
const SYSTEM_FOLDER: &str = "/run/husk";
const EXIT_TIMEOUT: Duration = Duration::from_secs(30);
const STATE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a `husk run` that was started just before another command may need to take its name.
const NAME_TIMEOUT: Duration = Duration::from_secs(1);
const SETUP_TIMEOUT: Duration = Duration::from_secs(300);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// As [`find`], but it waits a moment for a VM to appear, as after `husk run &` in a script.
pub fn find_starting(name: Option<&str>) -> Result<Vm> {
    let start = Instant::now();
    let is_meant = |vm: &Vm| name.is_none_or(|name| name == vm.name);
    while !list()?.iter().any(is_meant) && start.elapsed() < NAME_TIMEOUT {
        std::thread::sleep(POLL_INTERVAL);
    }
    find(name)
}

/// The running VM of that name, or with no name the only one that is running.
pub fn find(name: Option<&str>) -> Result<Vm> {
    let mut running = list()?;
    let names = running
        .iter()
        .map(|vm| &*vm.name)
        .collect::<Vec<_>>()
        .join(", ");
    running.retain(|vm| name.is_none_or(|name| name == vm.name));
    match (running.pop(), name) {
        (Some(vm), _) if running.is_empty() => Ok(vm),
        (Some(_), _) => bail!("several VMs are running ({names}); choose one with --name"),
        (None, None) => bail!("no VM is running"),
        (None, Some(name)) if names.is_empty() => bail!("no VM named {name} is running"),
        (None, Some(name)) => bail!("no VM named {name} is running; these are: {names}"),
    }
}

/// What a VM is doing, as users are told it. It combines the VMM's state with what `husk run`
/// knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// `husk run` is preparing the VM, or the VMM has not started the guest yet.
    Starting,
    /// The guest is awaited from another VMM.
    Incoming,
    Running,
    Paused,
    /// The guest has been asked to shut down.
    Stopping,
    NotAnswering,
    /// Only the record of a detached VM is left.
    Exited,
}

impl Display for State {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(match self {
            Self::Starting => "starting",
            Self::Incoming => "waiting for a migration",
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Stopping => "shutting down",
            Self::NotAnswering => "not answering",
            Self::Exited => "exited",
        })
    }
}

/// A running VM: its name, its API, and the folder of its sockets.
#[derive(Clone)]
pub struct Vm {
    pub name: String,
    pub api: Client,
    /// Absent unless `husk run` started the VM.
    folder: Option<PathBuf>,
}

impl Vm {
    /// A VMM that `husk run` did not start, known only by its API socket.
    pub fn at_socket(socket: &Path) -> Self {
        Self {
            name: socket.display().to_string(),
            api: Client::new(socket),
            folder: None,
        }
    }

    fn at(root: &Path, name: &str) -> Self {
        let folder = root.join(name);
        Self {
            name: name.into(),
            api: Client::new(folder.join(API_SOCKET)),
            folder: Some(folder),
        }
    }

    /// The path of a file in the VM's folder.
    pub fn file(&self, name: &str) -> Result<PathBuf> {
        let folder = self
            .folder
            .as_ref()
            .context("this works only for a VM that `husk run` started")?;
        Ok(folder.join(name))
    }

    fn lock(&self) -> Option<Flock> {
        let file = File::open(self.file(LOCK_FILE).ok()?).ok()?;
        fcntl_getlk(file, &FlockType::WriteLock.into()).ok()?
    }

    /// Whether the VM's `husk run` is still alive, and so holds the lock on its name.
    pub fn is_locked(&self) -> bool {
        self.lock().is_some()
    }

    /// Waits for the `husk run` of a VM that has been told to end. Afterwards its name and its
    /// disks can be used again.
    pub fn wait_until_gone(&self) -> Result<()> {
        let start = Instant::now();
        while self.is_locked() {
            ensure!(
                start.elapsed() < EXIT_TIMEOUT,
                "{} was told to stop, but its `husk run` is still there",
                self.name
            );
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    /// Whether the VM's `husk run` has ended, or does so in a moment. It outlasts its VMM a little.
    pub fn ends_soon(&self) -> bool {
        let start = Instant::now();
        while self.is_locked() && start.elapsed() < NAME_TIMEOUT {
            std::thread::sleep(POLL_INTERVAL);
        }
        !self.is_locked()
    }

    /// The process id of the VM's `husk run`, if that is in this process's PID namespace.
    pub fn pid(&self) -> Option<i32> {
        Some(self.lock()?.pid?.as_raw_pid())
    }

    /// When `husk run` took the name.
    pub fn started(&self) -> Option<SystemTime> {
        fs::metadata(self.file(LOCK_FILE).ok()?)
            .ok()?
            .modified()
            .ok()
    }

    pub fn state(&self) -> State {
        let has = |name| self.file(name).is_ok_and(|path| path.exists());
        // The socket appears once a VMM is behind it.
        if self.folder.is_some() && !has(API_SOCKET) {
            return State::Starting;
        }
        let api = self.api.with_timeout(STATE_TIMEOUT);
        match api.state() {
            Ok(VmState::NotStarted) if api.get::<MigrationStatus>("/migration").is_ok() => {
                State::Incoming
            }
            Ok(VmState::NotStarted) => State::Starting,
            Ok(VmState::Paused) => State::Paused,
            _ if has(STOPPING_FILE) => State::Stopping,
            Ok(VmState::Running) => State::Running,
            Err(_) => State::NotAnswering,
        }
    }

    /// As [`Self::state`], but it waits a moment for a VMM that is starting its guest.
    ///
    /// The guest runs a little before the VMM says so. A script that acts on the guest's first
    /// output should not be told that the VM has not started.
    pub fn settled_state(&self) -> State {
        let start = Instant::now();
        let has_vmm = self.file(API_SOCKET).is_ok_and(|socket| socket.exists());
        loop {
            match self.state() {
                State::Starting if has_vmm && start.elapsed() < STATE_TIMEOUT => {
                    std::thread::sleep(POLL_INTERVAL);
                }
                state => return state,
            }
        }
    }

    /// Waits while the VM is starting, and then until its guest is ready for commands.
    pub fn wait_until_set_up(&self) {
        let start = Instant::now();
        let is_setting_up = || self.file(SETTING_UP_FILE).is_ok_and(|path| path.exists());
        let is_on_its_way = || match self.state() {
            State::Starting => true,
            state => state == State::Running && is_setting_up(),
        };
        while self.is_locked() && is_on_its_way() && start.elapsed() < SETUP_TIMEOUT {
            std::thread::sleep((start.elapsed() / 8).clamp(POLL_INTERVAL, 25 * POLL_INTERVAL));
        }
    }

    /// Has [`Self::wait_until_set_up`] wait in every process, or lets it go.
    pub(crate) fn mark_setting_up(&self, is_setting_up: bool) {
        // Without the marker, a command that comes too early is only told that there is no agent.
        let _ = self.file(SETTING_UP_FILE).map(|path| match is_setting_up {
            true => fs::write(path, ""),
            false => fs::remove_file(path),
        });
    }

    /// The error for something that cannot be `done` to the VM in this state.
    pub fn wrong_state(&self, done: &str, state: State) -> anyhow::Error {
        // The connection's own error says more than "not answering".
        if state == State::NotAnswering
            && let Err(error) = self.api.with_timeout(Duration::from_secs(1)).state()
        {
            return error.into();
        }
        anyhow!("{} cannot be {done}: it is {state}", self.name)
    }

    /// Connects to one of the sockets in the VM's folder.
    pub fn connect(&self, socket: &str) -> Result<UnixStream> {
        Ok(socket_path::connect(&self.file(socket)?)?)
    }

    /// Makes [`Self::state`] report that the VM is shutting down, in every process.
    pub fn mark_stopping(&self) {
        // The marker only affects what is reported, so failing to make it is harmless.
        let _ = self.file(STOPPING_FILE).map(File::create);
    }
}

/// This user's running VMs, sorted by name.
pub fn list() -> Result<Vec<Vm>> {
    let root = root()?;
    let entries = match fs::read_dir(&root) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("cannot read {}", root.display()))?,
    };
    let vms = entries
        .flatten()
        .map(|entry| Vm::at(&root, &entry.file_name().to_string_lossy()));
    let mut vms: Vec<_> = vms.filter(Vm::is_locked).collect();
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
    // It is made first and checked afterwards. In the other order, another user could make it
    // between the check and its use.
    let _ = DirBuilder::new().mode(0o700).create(&folder);
    let is_private = |found: fs::Metadata| found.uid() == uid && found.mode() & 0o077 == 0;
    ensure!(
        fs::symlink_metadata(&folder).is_ok_and(is_private),
        "{} is not a private folder of yours; set HUSK_RUNTIME_DIR to one",
        folder.display()
    );
    Ok(folder)
}

/// The folder that holds the records of this user's detached VMs, by their names.
pub(crate) fn records_folder() -> Result<PathBuf> {
    Ok(root()?.join(RECORDS_FOLDER))
}

/// Ownership of a VM's name, and of the folder that goes with it. Dropping it removes the folder.
pub struct NameLock {
    pub vm: Vm,
    pub folder: PathBuf,
    _lock: File,
}

impl NameLock {
    /// Takes `name`, or fails if a running VM or a record has it.
    pub fn acquire(name: &str) -> Result<Self> {
        let name_lock = Self::try_acquire(name)?.map_err(|holder| {
            let pid = holder
                .pid()
                .map(|pid| format!(" (process {pid})"))
                .unwrap_or_default();
            anyhow!(
                "a VM named {name} is there already{pid}, and it is {}",
                holder.state()
            )
        })?;
        ensure!(
            !name_lock.has_record()?,
            "a VM named {name} has ended, and its output is kept; `husk rm {name}` frees the name"
        );
        Ok(name_lock)
    }

    /// Takes the first free name of `stem`, `stem-2`, `stem-3` and so on.
    pub fn acquire_first_free(stem: &str) -> Result<Self> {
        let mut name = stem.to_owned();
        let mut number = 1;
        loop {
            if let Ok(name_lock) = Self::try_acquire(&name)?
                && !name_lock.has_record()?
            {
                return Ok(name_lock);
            }
            number += 1;
            name = format!("{stem}-{number}");
        }
    }

    fn has_record(&self) -> Result<bool> {
        Ok(records_folder()?.join(&self.vm.name).exists())
    }

    /// The outer error is a failure. The inner one is the running VM that has the name.
    fn try_acquire(name: &str) -> Result<Result<Self, Vm>> {
        let root = root()?;
        let (vm, folder) = (Vm::at(&root, name), root.join(name));
        let lock = lock(&folder).with_context(|| {
            format!(
                "cannot use {}; set HUSK_RUNTIME_DIR to a folder you can write",
                folder.display()
            )
        })?;
        let Some(lock) = lock else { return Ok(Err(vm)) };
        let name_lock = Self {
            vm,
            folder,
            _lock: lock,
        };
        clear(&name_lock.folder)?;
        Ok(Ok(name_lock))
    }

    /// Makes a listening socket in the folder.
    pub fn listen(&self, name: &str) -> Result<UnixListener> {
        let path = self.folder.join(name);
        socket_path::bind(&path).with_context(|| format!("cannot listen on {}", path.display()))
    }
}

impl Drop for NameLock {
    fn drop(&mut self) {
        release(&self.folder);
    }
}

/// Removes the folder of a [`NameLock`], for a process that exits without dropping it. The lock
/// file goes last: until then no other process can take the name and put files there.
pub fn release(folder: &Path) {
    let _ = clear(folder)
        .and_then(|()| fs::remove_file(folder.join(LOCK_FILE)))
        .and_then(|()| fs::remove_dir(folder));
}

/// Makes `folder` if needed and locks its lock file. Gives `None` if another process has the lock.
fn lock(folder: &Path) -> io::Result<Option<File>> {
    let path = folder.join(LOCK_FILE);
    // The previous owner may be removing the folder at this moment, so each step may need a retry.
    for _ in 0..100 {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)?;
        // A folder that has files but no lock file was not made by us, and must not be cleared.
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
        // The previous owner may have removed the file between our open and our lock.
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
        } else if entry.file_name() != LOCK_FILE {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}
