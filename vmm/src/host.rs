//! Turns the names in a configuration into open files.
//!
//! A name is first looked up among the descriptors that were lent to the VMM, which lets a launcher
//! open everything with its own permissions. Any other name is opened as a path.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::os::unix::net::{UnixListener, UnixStream};

use kvm_ioctls::Kvm;
use rustix::fs::OFlags;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::error::{Context, Error, Result, ensure};

const MAX_LENT: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Read,
    ReadWrite,
}

#[derive(Default)]
pub struct Host {
    lent: BTreeMap<String, Vec<OwnedFd>>,
    /// Kept open from configuration on and through reboots, as they would vanish when closed.
    listeners: BTreeMap<String, BoundSocket>,
    taps: BTreeMap<String, Vec<File>>,
}

/// A socket whose file the VMM made, and removes.
struct BoundSocket {
    path: String,
    listener: UnixListener,
    /// No configuration names it, yet it stays.
    permanent: bool,
}

impl Drop for BoundSocket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl Host {
    /// Replaces whatever was lent under `name`.
    pub fn lend(&mut self, name: String, descriptors: Vec<OwnedFd>) -> Result<()> {
        ensure!(
            !descriptors.is_empty(),
            "no descriptor came with the name {name:?}"
        );
        let others = self
            .lent
            .iter()
            .filter(|(other, _)| **other != name)
            .flat_map(|(_, list)| list);
        ensure!(
            others.count() + descriptors.len() <= MAX_LENT,
            "at most {MAX_LENT} descriptors can be lent"
        );
        self.lent.insert(name, descriptors);
        Ok(())
    }

    pub(crate) fn is_lent(&self, name: &str) -> bool {
        self.lent.contains_key(name)
    }

    /// The `index`th descriptor that was lent as `name`, if any was.
    fn borrow(&self, name: &str, index: usize) -> Result<Option<File>> {
        let Some(list) = self.lent.get(name) else {
            return Ok(None);
        };
        let lent = list
            .get(index)
            .context(format_args!("too few descriptors were lent as {name:?}"))?;
        Ok(Some(lent.try_clone()?.into()))
    }

    pub(crate) fn open(&self, name: &str, access: Access) -> Result<File> {
        self.open_nth(name, 0, access)
    }

    pub(crate) fn open_nth(&self, name: &str, index: usize, access: Access) -> Result<File> {
        let write = access == Access::ReadWrite;
        if let Some(file) = self.borrow(name, index)? {
            let writable = rustix::fs::fcntl_getfl(&file)
                .map_err(io::Error::from)?
                .intersects(OFlags::RWMODE);
            ensure!(
                writable || !write,
                "the descriptor lent as {name:?} is not open for writing"
            );
            return Ok(file);
        }
        // Without O_NONBLOCK, a FIFO given by mistake would hang the VMM.
        let file = File::options()
            .read(true)
            .write(write)
            .custom_flags(libc::O_NONBLOCK)
            .open(name);
        let file = file.context(format_args!("cannot open {name:?}"))?;
        rustix::io::ioctl_fionbio(&file, false).map_err(io::Error::from)?;
        Ok(file)
    }

    /// A file or FIFO to append to, which never blocks. A FIFO needs no reader yet.
    pub fn open_output(&self, name: &str) -> Result<File> {
        if let Some(file) = self.borrow(name, 0)? {
            rustix::io::ioctl_fionbio(&file, true).map_err(io::Error::from)?;
            return Ok(file);
        }
        let file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(name);
        file.context(format_args!("cannot open {name:?}"))
    }

    pub(crate) fn kvm(&self) -> Result<Kvm> {
        let device = match self.borrow("/dev/kvm", 0)? {
            Some(device) => device,
            None => File::options()
                .read(true)
                .write(true)
                .open("/dev/kvm")
                .map_err(explain_no_kvm)?,
        };
        let kvm = crate::sys::kvm_from(device);
        ensure!(
            kvm.get_api_version() == 12,
            "/dev/kvm is not KVM; mount the host's real device there"
        );
        Ok(kvm)
    }

    /// Work that the first boot will need, for a thread with time to spare. What goes wrong here is
    /// reported then.
    pub fn head_start(&self) -> impl FnOnce() + Send + use<> {
        let kvm = self.kvm();
        move || drop(kvm.and_then(|kvm| crate::arch::supported_cpuid(&kvm)))
    }

    /// A listener that stays for the life of the process.
    pub fn listen_for_good(&mut self, name: &str) -> Result<UnixListener> {
        let listener = self.listen(name)?;
        self.listeners
            .entry(name.into())
            .and_modify(|bound| bound.permanent = true);
        Ok(listener)
    }

    /// A non-blocking listener.
    pub(crate) fn listen(&mut self, name: &str) -> Result<UnixListener> {
        let listener = match (self.borrow(name, 0)?, self.listeners.get(name)) {
            (Some(lent), _) => OwnedFd::from(lent).into(),
            (None, Some(bound)) => {
                ensure!(!bound.permanent, "{name:?} is the API's socket");
                bound.listener.try_clone()?
            }
            (None, None) => {
                let listener = bind(name).context(format_args!("cannot listen on {name:?}"))?;
                let bound = BoundSocket {
                    path: name.into(),
                    listener,
                    permanent: false,
                };
                self.listeners
                    .entry(name.into())
                    .or_insert(bound)
                    .listener
                    .try_clone()?
            }
        };
        listener.set_nonblocking(true)?;
        Ok(listener)
    }

    /// A blocking connection to a server.
    pub(crate) fn connect(&self, name: &str) -> Result<UnixStream> {
        let stream = match self.borrow(name, 0)? {
            Some(lent) => OwnedFd::from(lent).into(),
            None => dial(name).context(format_args!("cannot connect to {name:?}"))?,
        };
        stream.set_nonblocking(false)?;
        Ok(stream)
    }

    pub(crate) fn tap(&mut self, name: &str, queues: usize) -> Result<Vec<File>> {
        if self.is_lent(name) {
            return (0..queues)
                .map(|queue| self.open_nth(name, queue, Access::ReadWrite))
                .collect();
        }
        if self.taps.get(name).is_none_or(|open| open.len() != queues) {
            self.taps.remove(name);
            let attach = |_| {
                let tun = self.open("/dev/net/tun", Access::ReadWrite)?;
                let attached = devices::attach_tap(&tun, name, queues > 1);
                attached
                    .map(|()| tun)
                    .context(format_args!("cannot attach to the tap {name:?}"))
            };
            let opened = (0..queues).map(attach).collect::<Result<_>>()?;
            self.taps.insert(name.into(), opened);
        }
        Ok(self.taps[name]
            .iter()
            .map(File::try_clone)
            .collect::<io::Result<_>>()?)
    }

    /// Closes the sockets and taps that `config` does not name.
    pub(crate) fn release_unused(&mut self, config: &spec::VmConfig) {
        let ports = config.console.iter().flat_map(|console| &console.ports);
        let mut sockets: Vec<_> = ports.flat_map(|port| &port.socket).collect();
        sockets.extend(config.vsock.as_ref().map(|vsock| &vsock.uds_path));
        self.listeners
            .retain(|name, bound| bound.permanent || sockets.contains(&name));
        self.taps.retain(|name, _| {
            config
                .network_interfaces
                .iter()
                .any(|net| net.host_dev_name == *name)
        });
    }
}

/// Connects without waiting for a server whose backlog is full.
pub(crate) fn dial(path: &str) -> io::Result<UnixStream> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket.into())
}

/// Takes the place of a socket that a crash left behind, but never of a live one.
fn bind(path: &str) -> io::Result<UnixListener> {
    match UnixListener::bind(path) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            if !fs::symlink_metadata(path)?.file_type().is_socket() {
                return Err(io::Error::other("a file that is not a socket is there"));
            }
            if !dial(path).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
                return Err(io::Error::other("another process is listening there"));
            }
            fs::remove_file(path)?;
            UnixListener::bind(path)
        }
        bound => bound,
    }
}

fn explain_no_kvm(error: io::Error) -> Error {
    let advice = match error.raw_os_error() {
        Some(libc::ENOENT | libc::ENODEV | libc::ENXIO) => {
            "KVM is missing: turn on virtualization in the firmware (or nested virtualization in \
             the cloud), load kvm_intel or kvm_amd, and give /dev/kvm to the container"
        }
        Some(libc::EACCES) => "KVM is forbidden to this user: join the group that owns /dev/kvm",
        Some(libc::EPERM) => {
            "KVM is forbidden by the device cgroup: give /dev/kvm to the container"
        }
        _ => "KVM cannot be used",
    };
    Error::new(format_args!("{advice} (cannot open /dev/kvm: {error})"))
}
