//! Turns the names in a configuration into open files.
//!
//! A name is first looked up among the descriptors that were lent to the VMM, which lets a launcher
//! open everything with its own permissions. Any other name is opened as a path.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use devices::virtio::fs::FsSocket;
use kvm_ioctls::{Kvm, VmFd};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::OFlags;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use socket_path::ShortPath;

use crate::error::{Context, Error, ErrorKind, Result, ensure};

const MAX_LENT: usize = 1024;

/// What a file is opened for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Read,
    ReadWrite,
}

/// The files, sockets and taps that the VMM has been lent or keeps open.
#[derive(Default)]
pub struct HostResources {
    lent: BTreeMap<String, Vec<OwnedFd>>,
    /// Kept open from configuration on and through reboots, as they would vanish when closed.
    listeners: BTreeMap<String, BoundSocket>,
    taps: BTreeMap<String, Vec<File>>,
    connections: BTreeMap<String, UnixStream>,
    /// It was made ahead of need, and has nothing in it yet.
    spare_vm: Option<VmFd>,
}

/// A socket whose file the VMM made, and removes.
struct BoundSocket {
    path: String,
    listener: UnixListener,
    /// Kept open although no device uses it: this is the API's listening socket.
    permanent: bool,
}

impl Drop for BoundSocket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl HostResources {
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
        self.connections.remove(&name);
        self.lent.insert(name, descriptors);
        Ok(())
    }

    /// Closes the descriptors that were lent as `name`, and tells whether there were any.
    ///
    /// A device or a job that has opened the name has a duplicate of its own, and keeps working.
    /// The file, and any lock on it, goes when that is closed too.
    pub fn close_lent(&mut self, name: &str) -> bool {
        self.lent.remove(name).is_some()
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

    /// Asks KVM for its CPUID leaves, which is slow, on a thread that has time to spare. An error
    /// is left for the first boot to find and report.
    pub fn prefetch_cpuid(&self) -> impl FnOnce() + Send + use<> {
        let kvm = self.kvm();
        move || drop(kvm.and_then(|kvm| crate::arch::supported_cpuid(&kvm)))
    }

    /// Does the slow parts of a start that need no configuration, while that is on its way. An
    /// error is left for the start to find and report.
    pub fn prepare_start(&mut self) {
        self.prefetch_cpuid()();
        self.spare_vm = self.kvm().and_then(|kvm| create_vm(&kvm)).ok();
    }

    /// An empty VM.
    pub(crate) fn new_vm(&mut self, kvm: &Kvm) -> Result<VmFd> {
        self.spare_vm.take().map_or_else(|| create_vm(kvm), Ok)
    }

    /// A CPU template that hides every feature that this host cannot give a guest.
    pub fn describe_cpu(&self) -> Result<spec::CpuConfig> {
        crate::arch::describe_host_cpu(&self.kvm()?)
    }

    /// A listener that stays for the life of the process.
    pub fn listen_persistent(&mut self, name: &str) -> Result<UnixListener> {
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
            None => {
                connect_nonblocking(name).context(format_args!("cannot connect to {name:?}"))?
            }
        };
        stream.set_nonblocking(false)?;
        Ok(stream)
    }

    /// Takes a socket that was lent for one use, so that it closes when its user is done.
    pub(crate) fn take_lent(&mut self, name: &str) -> Option<OwnedFd> {
        self.lent.remove(name)?.pop()
    }

    /// A connection that lasts through reboots, for a server that ends with its first one.
    pub(crate) fn connect_persistent(&mut self, name: &str) -> Result<FsSocket> {
        let is_new = self.connections.get(name).is_none_or(has_hung_up);
        if is_new {
            self.connections.insert(name.into(), self.connect(name)?);
        }
        let stream = self.connections[name].try_clone()?;
        Ok(FsSocket { stream, is_new })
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
        sockets.extend(
            config
                .display
                .iter()
                .flat_map(|display| &display.vnc_socket),
        );
        self.listeners
            .retain(|name, bound| bound.permanent || sockets.contains(&name));
        self.connections
            .retain(|name, _| config.filesystems.iter().any(|fs| fs.socket == *name));
        self.taps.retain(|name, _| {
            config
                .network_interfaces
                .iter()
                .any(|net| net.host_dev_name == *name)
        });
    }
}

fn has_hung_up(stream: &UnixStream) -> bool {
    let mut watched = [PollFd::new(stream, PollFlags::RDHUP)];
    rustix::event::poll(&mut watched, Some(&Timespec::default())) != Ok(0)
}

/// Connects without waiting for a server whose backlog is full.
fn connect_nonblocking(path: &str) -> io::Result<UnixStream> {
    connect_address(ShortPath::to_socket(path.as_ref())?.as_path())
}

/// Connects to `PATH_PORT`, as the vsock device does for the guest. Its thread may open no file, so
/// the folder of a long path is opened here.
pub(crate) fn port_connector(path: &str) -> impl Fn(u32) -> io::Result<UnixStream> + Send + use<> {
    let longest_suffix = format!("_{}", u32::MAX).len();
    // If this fails, the ports whose paths do fit can still be reached.
    let prefix = ShortPath::through_folder(path.as_ref(), longest_suffix)
        .unwrap_or_else(|_| ShortPath::unchanged(path.as_ref()));
    move |port| connect_address(format!("{}_{port}", prefix.as_path().display()).as_ref())
}

fn connect_address(path: &Path) -> io::Result<UnixStream> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket.into())
}

/// Takes the place of a socket that a crash left behind, but never of a live one.
fn bind(path: &str) -> io::Result<UnixListener> {
    match socket_path::bind(path.as_ref()) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
            if !fs::symlink_metadata(path)?.file_type().is_socket() {
                return Err(io::Error::other("a file that is not a socket is there"));
            }
            if !connect_nonblocking(path)
                .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
            {
                return Err(io::Error::other("another process is listening there"));
            }
            fs::remove_file(path)?;
            socket_path::bind(path.as_ref())
        }
        bound => bound,
    }
}

pub(crate) fn create_vm(kvm: &Kvm) -> Result<VmFd> {
    loop {
        match kvm.create_vm() {
            Err(error) if error.errno() == libc::EINTR => {}
            vm => return vm.context("KVM cannot create a VM (is another hypervisor running?)"),
        }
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
    Error::with_kind(
        ErrorKind::Unsupported,
        format_args!("{advice} (cannot open /dev/kvm: {error})"),
    )
}
