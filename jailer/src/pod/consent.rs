//! The jailer's part in the handshake with a pod's launcher.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use launcher::Request;
use launcher::protocol::{self, Answer, Consent};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use rustix::process::Gid;
use rustix::rand::{GetRandomFlags, getrandom};

use super::Pod;
use crate::error::{Result, Step, refuse};
use crate::privileges::User;
use crate::procfs::Proc;
use crate::sys;

/// How long a launcher may keep the jailer waiting.
const PATIENCE: Duration = Duration::from_secs(30);

/// A connection to a launcher.
pub struct Connection(UnixStream);

/// What a launcher has agreed to and handed over.
pub struct Launcher {
    pub request: Request,
    pub user: User,
    pub stdio: [OwnedFd; 3],
    pub api: OwnedFd,
    pub lifeline: OwnedFd,
}

impl Connection {
    pub fn inherit(fd: RawFd) -> Result<Self> {
        let socket = sys::inherited(fd).step(format_args!("use descriptor {fd}"))?;
        if sockopt::socket_domain(&socket) != Ok(AddressFamily::UNIX) {
            refuse!("cannot use descriptor {fd}: it is not a Unix socket");
        }
        let stream = UnixStream::from(socket);
        stream
            .set_nonblocking(false)
            .step(format_args!("use descriptor {fd}"))?;
        Ok(Self(stream))
    }

    /// The path leads into the pod's files, so it may not hold a symbolic link that the pod could plant.
    pub fn dial(proc_dir: &Path, path: &Path) -> Result<Self> {
        let step = format!("connect to {}", path.display());
        let open = |from: BorrowedFd, path: &Path, resolve| {
            rustix::fs::openat2(
                from,
                path,
                OFlags::PATH | OFlags::CLOEXEC,
                Mode::empty(),
                resolve,
            )
        };
        let socket_file = match split_process_root(proc_dir, path) {
            // Inside a process's root, links can be followed as that process would follow them.
            Some((root, rest)) => open(CWD, root, ResolveFlags::empty()).and_then(|root| {
                open(
                    root.as_fd(),
                    rest,
                    ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS,
                )
            }),
            None => open(CWD, path, ResolveFlags::NO_SYMLINKS),
        };
        if matches!(socket_file, Err(Errno::LOOP)) {
            refuse!("cannot {step}: the path holds a symbolic link");
        }
        let socket_file = socket_file.step(&step)?;
        let connect = || {
            let socket = rustix::net::socket_with(
                AddressFamily::UNIX,
                SocketType::STREAM,
                SocketFlags::CLOEXEC,
                None,
            )?;
            sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(PATIENCE))?;
            let address =
                SocketAddrUnix::new(proc_dir.join(format!("self/fd/{}", socket_file.as_raw_fd())))?;
            rustix::net::connect(&socket, &address).map(|()| Self(socket.into()))
        };
        connect().step(step)
    }

    /// Learns from the kernel which process the launcher is, and from the launcher what it wants.
    pub fn hear(&self, proc: &Proc) -> Result<(Pod, Launcher)> {
        let step = "learn who the launcher is";
        let peer = sockopt::socket_peercred(&self.0).step(step)?;
        let groups = sys::peer_groups(self.0.as_fd()).step(step)?;
        let pod = Pod::by_pid(proc, peer.pid)?;

        // The process that opened the connection may be gone, and its id reused. But if the one we
        // now hold answers a fresh challenge under that id, and still lives, it is the launcher.
        let mut nonce = [0; 8];
        getrandom(&mut nonce, GetRandomFlags::empty()).step(step)?;
        let nonce = u64::from_ne_bytes(nonce);
        sockopt::set_socket_passcred(&self.0, true).step(step)?;
        self.0.set_write_timeout(Some(PATIENCE)).step(step)?;
        self.tell(
            &Answer::Challenge {
                version: protocol::VERSION,
                nonce,
            },
            &[],
        )?;
        let consent = protocol::receive::<Consent>(&self.0, Some(Instant::now() + PATIENCE))
            .step("hear the launcher's consent")?;
        if consent.message.nonce != nonce
            || consent.sender.map(|sender| sender.pid) != Some(peer.pid)
        {
            refuse!("the consent does not come from the process that opened the connection");
        }
        pod.process.start_time().step(step)?;

        // A folder would be a way out of the VMM's root.
        let is_folder = |fd| {
            rustix::fs::fstat(fd).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_dir())
        };
        let any_folder = consent.descriptors.iter().any(is_folder);
        let (Ok([stdin, stdout, stderr, api, lifeline]), false) =
            (<[OwnedFd; 5]>::try_from(consent.descriptors), any_folder)
        else {
            refuse!(
                "the launcher must hand over three standard streams, an API socket and a lifeline"
            );
        };
        let user = User {
            uid: peer.uid,
            gid: peer.gid,
            groups: groups.into_iter().map(Gid::from_raw).collect(),
        };
        Ok((
            pod,
            Launcher {
                request: consent.message.request,
                user,
                stdio: [stdin, stdout, stderr],
                api,
                lifeline,
            },
        ))
    }

    pub fn tell(&self, answer: &Answer, descriptors: &[BorrowedFd]) -> Result<()> {
        protocol::send(&self.0, answer, descriptors).step("answer the launcher")
    }
}

/// Splits `/proc/PID/root/REST`.
fn split_process_root<'a>(proc_dir: &Path, path: &'a Path) -> Option<(&'a Path, &'a Path)> {
    let is_root =
        |folder: &&Path| folder.ends_with("root") && folder.ancestors().nth(2) == Some(proc_dir);
    let root = path.ancestors().find(is_root)?;
    Some((root, path.strip_prefix(root).ok()?))
}
