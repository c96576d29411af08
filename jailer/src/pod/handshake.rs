//! The jailer's side of the handshake with a pod's launcher.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use launcher::LaunchOptions;
use launcher::protocol::{self, JailerMessage, LaunchRequest};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use rustix::process::Gid;
use rustix::rand::{GetRandomFlags, getrandom};

use super::Pod;
use crate::error::{Context, Result, bail};
use crate::privileges::User;
use crate::procfs::ProcFs;
use crate::sys;

/// How long a launcher may keep the jailer waiting.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

/// A connection to a launcher.
pub struct LauncherConnection(UnixStream);

/// Who a launcher is, what it asks for, and the descriptors that it has passed.
pub struct LauncherInfo {
    pub request: LaunchOptions,
    pub user: User,
    pub stdio: [OwnedFd; 3],
    pub api: OwnedFd,
    pub liveness_pipe: OwnedFd,
}

impl LauncherConnection {
    pub fn inherit(fd: RawFd) -> Result<Self> {
        let socket = sys::inherited(fd).context(format_args!("use descriptor {fd}"))?;
        if sockopt::socket_domain(&socket) != Ok(AddressFamily::UNIX) {
            bail!("cannot use descriptor {fd}: it is not a Unix socket");
        }
        let stream = UnixStream::from(socket);
        stream
            .set_nonblocking(false)
            .context(format_args!("use descriptor {fd}"))?;
        Ok(Self(stream))
    }

    /// The path leads into the pod's files, so it may not hold a symbolic link that the pod could
    /// plant.
    pub fn connect(proc_dir: &Path, path: &Path) -> Result<Self> {
        let action = format!("connect to {}", path.display());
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
            bail!("cannot {action}: the path holds a symbolic link");
        }
        let socket_file = socket_file.context(&action)?;
        let connect = || {
            let socket = rustix::net::socket_with(
                AddressFamily::UNIX,
                SocketType::STREAM,
                SocketFlags::CLOEXEC,
                None,
            )?;
            sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(HANDSHAKE_TIMEOUT))?;
            let address =
                SocketAddrUnix::new(proc_dir.join(format!("self/fd/{}", socket_file.as_raw_fd())))?;
            rustix::net::connect(&socket, &address).map(|()| Self(socket.into()))
        };
        connect().context(action)
    }

    /// Learns from the kernel which process the launcher is, and from the launcher what it wants.
    pub fn receive_request(&self, proc: &ProcFs) -> Result<(Pod, LauncherInfo)> {
        let action = "learn who the launcher is";
        let peer = sockopt::socket_peercred(&self.0).context(action)?;
        let groups = sys::peer_groups(self.0.as_fd()).context(action)?;
        let pod = Pod::by_pid(proc, peer.pid)?;

        // The process that opened the connection may be gone, and its id reused. But if the one we
        // now hold answers a fresh challenge under that id, and still lives, it is the launcher.
        let mut nonce = [0; 8];
        getrandom(&mut nonce, GetRandomFlags::empty()).context(action)?;
        let nonce = u64::from_ne_bytes(nonce);
        sockopt::set_socket_passcred(&self.0, true).context(action)?;
        self.0
            .set_write_timeout(Some(HANDSHAKE_TIMEOUT))
            .context(action)?;
        self.send(
            &JailerMessage::Challenge {
                version: protocol::VERSION,
                nonce,
            },
            &[],
        )?;
        let received =
            protocol::receive::<LaunchRequest>(&self.0, Some(Instant::now() + HANDSHAKE_TIMEOUT))
                .context("receive the launcher's request")?;
        if received.message.nonce != nonce
            || received.sender.map(|sender| sender.pid) != Some(peer.pid)
        {
            bail!("the request does not come from the process that opened the connection");
        }
        pod.process.start_time().context(action)?;

        // A descriptor of a folder would be a way out of the VMM's root.
        let is_folder = |fd| {
            // A plain `fstat` would wait for a FUSE server, which the pod may run.
            let cached = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
            rustix::fs::statx(fd, "", cached, StatxFlags::TYPE).map_or(true, |stat| {
                FileType::from_raw_mode(stat.stx_mode.into()).is_dir()
            })
        };
        let any_folder = received.descriptors.iter().any(is_folder);
        let (Ok([stdin, stdout, stderr, api, liveness_pipe]), false) =
            (<[OwnedFd; 5]>::try_from(received.descriptors), any_folder)
        else {
            bail!(
                "the launcher must hand over three standard streams, an API socket and a liveness pipe"
            );
        };
        let user = User {
            uid: peer.uid,
            gid: peer.gid,
            groups: groups.into_iter().map(Gid::from_raw).collect(),
        };
        Ok((
            pod,
            LauncherInfo {
                request: received.message.request,
                user,
                stdio: [stdin, stdout, stderr],
                api,
                liveness_pipe,
            },
        ))
    }

    pub fn send(&self, answer: &JailerMessage, descriptors: &[BorrowedFd]) -> Result<()> {
        protocol::send(&self.0, answer, descriptors).context("answer the launcher")
    }
}

/// Splits `/proc/PID/root/REST`.
fn split_process_root<'a>(proc_dir: &Path, path: &'a Path) -> Option<(&'a Path, &'a Path)> {
    let is_root =
        |folder: &&Path| folder.ends_with("root") && folder.ancestors().nth(2) == Some(proc_dir);
    let root = path.ancestors().find(is_root)?;
    Some((root, path.strip_prefix(root).ok()?))
}
