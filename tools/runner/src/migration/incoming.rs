//! Waits for a VM on behalf of a VMM that has been configured as its source is.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::SystemTime;

use anyhow::{Context, Result};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustls::ServerConfig;
use spec::{MigrationReceive, VmConfig};

use super::tunnel::Tunnel;
use super::{Address, Key};
use crate::disk::Disk;
use crate::registry::{NameLock, Vm};

/// Where the VMM waits, in the VM's folder, for the connections that have shown the key.
const TUNNEL_SOCKET: &str = "migration.sock";
/// More TCP connections than this at one time are closed unheard.
const MAX_CONNECTIONS: usize = 32;

/// Asks for a VM to be received, and not booted.
pub struct Incoming {
    pub address: Address,
    /// For TCP. Without one, a key is made and logged.
    pub key: Option<Key>,
}

/// Takes connections at the address until it is dropped.
pub(crate) enum Listener {
    /// The socket's path, and its inode.
    Unix(PathBuf, u64),
    Tcp(TcpListener),
}

impl Incoming {
    /// Has the configured VMM wait for the VM, with the top images of `copy_drives` to fill.
    pub(crate) fn listen(self, name_lock: &NameLock, copy_drives: Vec<String>) -> Result<Listener> {
        let (vm, cannot) = (&name_lock.vm, || {
            format!("cannot listen on {}", self.address)
        });
        let receive = |socket: UnixListener, address: String| {
            vm.api.lend(&address, &[socket.as_fd()])?;
            let request = MigrationReceive {
                connection: address,
                copy_drives,
            };
            vm.api.put("/migration/receive", &request)?;
            log::info!(
                "{} is waiting for its VM on {}",
                vm.name,
                request.connection
            );
            anyhow::Ok(())
        };
        match &self.address {
            Address::Unix(path) => {
                let socket = bind_private(path).with_context(cannot)?;
                let listener = Listener::Unix(path.clone(), fs::metadata(path)?.ino());
                receive(socket, self.address.to_string()).map(|()| listener)
            }
            Address::Tcp(address) => {
                let tcp = TcpListener::bind(address).with_context(cannot)?;
                let key = self.key.clone().map_or_else(Key::generate, Ok)?;
                receive(
                    name_lock.listen(TUNNEL_SOCKET)?,
                    tcp.local_addr()?.to_string(),
                )?;
                if self.key.is_none() {
                    log::info!("`husk migrate` needs HUSK_MIGRATION_KEY={}", key.reveal());
                }
                let (config, vm, listener) = (key.server_config()?, vm.clone(), tcp.try_clone()?);
                thread::spawn(move || serve(&listener, &config, &vm));
                Ok(Listener::Tcp(tcp))
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        match self {
            // Another target may have taken the path since the VMM closed the socket.
            Self::Unix(path, inode) if fs::metadata(&path).is_ok_and(|it| it.ino() == *inode) => {
                let _ = fs::remove_file(path);
            }
            Self::Unix(..) => {}
            // This ends the thread that is accepting.
            Self::Tcp(tcp) => drop(rustix::net::shutdown(tcp, rustix::net::Shutdown::Read)),
        }
    }
}

/// Whoever can connect can put a VM of their choice on this one's disks, so only this user may.
fn bind_private(path: &Path) -> io::Result<UnixListener> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|it| it.file_type().is_socket());
    let is_refused = |error: io::Error| error.kind() == ErrorKind::ConnectionRefused;
    if is_socket && socket_path::connect(path).is_err_and(is_refused) {
        fs::remove_file(path)?;
    }
    // The socket gets its name only once it has its mode.
    let folder = tempfile::Builder::new()
        .prefix(".husk-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(Path::new(".").join(path.with_file_name("")))?;
    let hidden = folder.path().join("socket");
    let listener = socket_path::bind(&hidden)?;
    fs::set_permissions(&hidden, Permissions::from_mode(0o600))?;
    fs::hard_link(&hidden, path).map(|()| listener)
}

/// Joins each connection that shows the key to the VMM. Others, such as port scans, change nothing.
fn serve(listener: &TcpListener, config: &Arc<ServerConfig>, vm: &Vm) {
    let open = Arc::new(());
    loop {
        let tcp = match listener.accept() {
            Ok((tcp, _)) if Arc::strong_count(&open) <= MAX_CONNECTIONS => tcp,
            Err(error) if error.kind() == ErrorKind::InvalidInput => return,
            _ => continue,
        };
        let (config, vm, counted) = (config.clone(), vm.clone(), open.clone());
        thread::spawn(move || {
            let _counted = counted;
            let tunnel = Tunnel::to_source(tcp, config)?;
            vm.connect(TUNNEL_SOCKET).map(|vmm| tunnel.relay(&vmm))
        });
    }
}

/// The drives whose top images this side has made itself, and so cannot share with the source.
/// `is_new` says that of each drive, but for those at the end that Husk has added itself.
pub(crate) fn copied_drives(config: &VmConfig, is_new: &[bool]) -> Vec<String> {
    let drives = config.drives.iter().enumerate();
    drives
        .filter(|(index, drive)| is_new.get(*index).map_or(!drive.read_only(), |it| *it))
        .map(|(_, drive)| drive.drive_id.clone())
        .collect()
}

/// The images that a target makes to take its copies. Unless they are kept, they are removed when
/// this is dropped, since the next attempt would take them for the source's own.
#[derive(Default)]
pub(crate) struct NewImages {
    /// Each with the time of its making, once that has been noted.
    files: Vec<(PathBuf, Option<SystemTime>)>,
    /// The VMM has begun to fill them, so what changes them is known not to be another VM.
    pub are_being_filled: bool,
}

impl NewImages {
    /// Those that preparing `disks` will make.
    pub fn of(disks: &[Disk]) -> Self {
        let paths = disks.iter().filter_map(Disk::file_to_make);
        Self {
            files: paths.map(|path| (path.into(), None)).collect(),
            are_being_filled: false,
        }
    }

    pub fn note_made(&mut self) {
        for (path, made) in &mut self.files {
            *made = fs::metadata(path).and_then(|it| it.modified()).ok();
        }
    }

    pub fn keep(mut self) {
        self.files.clear();
    }
}

impl Drop for NewImages {
    fn drop(&mut self) {
        for (path, made) in &self.files {
            // On shared storage, another VM may have started on it meanwhile.
            if let Ok(file) = File::options().write(true).open(path)
                && fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive).is_ok()
                && (self.are_being_filled
                    || file.metadata().and_then(|it| it.modified()).ok() == *made)
            {
                let _ = fs::remove_file(path);
            }
        }
    }
}
