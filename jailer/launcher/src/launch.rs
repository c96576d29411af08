//! Connects to a jailer, and carries out the launcher's side of the handshake.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use rustix::process::{Gid, Uid, geteuid, getpid, set_child_subreaper};
use rustix::thread::{CapabilitySet, CapabilitySets};

use crate::protocol::{self, AuthRequest, JailerMessage, LaunchOptions, LaunchRequest};
use crate::{Dns, Responder, VmmProcess};

/// Whom the VMM runs as when root launches it outside Kubernetes.
const NOBODY: u32 = 65534;
/// How long to wait for `husk-node` to come back, as during its upgrade.
const NODE_RESTART_TIMEOUT: Duration = Duration::from_secs(60);

/// Why no VMM was started.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{0}")]
    Refused(String),
    #[error("cannot {step}: {cause}")]
    Io { step: String, cause: io::Error },
}

fn io_error<E: Into<io::Error>>(step: impl Into<String>) -> impl FnOnce(E) -> Error {
    |cause| Error::Io {
        step: step.into(),
        cause: cause.into(),
    }
}

/// How the launcher reaches a jailer, which depends on who starts that.
#[derive(Clone)]
pub enum LaunchMethod {
    /// `husk-node` starts it, for a container that was allocated a slot.
    Node { socket: PathBuf, secret: String },
    /// An operator starts it, with `--pod-socket` and this path.
    Listen(PathBuf),
    /// This process starts it. Without the privilege for a jail, the VMM runs under Landlock in
    /// `work_dir`.
    Local {
        jailer: PathBuf,
        vmm: PathBuf,
        work_dir: PathBuf,
    },
}

impl LaunchMethod {
    /// The method `Node`, if `husk-node` has put its socket in this container's environment.
    pub fn from_environment() -> Option<Self> {
        Some(Self::Node {
            socket: env::var_os(protocol::SOCKET_VARIABLE)?.into(),
            secret: env::var(protocol::SECRET_VARIABLE).unwrap_or_default(),
        })
    }
}

/// The descriptors that a launcher passes to its VMM.
#[derive(Debug, Clone, Copy)]
pub struct VmmDescriptors<'a> {
    /// The serial port's input.
    pub stdin: BorrowedFd<'a>,
    /// The serial port's output.
    pub stdout: BorrowedFd<'a>,
    /// The VMM's log.
    pub stderr: BorrowedFd<'a>,
    /// A listening Unix socket, on which the VMM serves its API.
    pub api: BorrowedFd<'a>,
}

/// Whether this process runs in a pod or another container.
pub fn in_pod() -> bool {
    let variables = ["KUBERNETES_SERVICE_HOST", protocol::SOCKET_VARIABLE];
    variables.iter().any(|name| env::var_os(name).is_some())
        || ["/.dockerenv", "/run/.containerenv"]
            .iter()
            .any(|path| Path::new(path).exists())
}

/// Has a jailed VMM started in this process's namespaces and cgroup.
///
/// If the guest is given addresses, this starts a thread that serves them until the VMM ends.
pub fn launch(
    method: &LaunchMethod,
    request: &LaunchOptions,
    vmm_fds: VmmDescriptors,
) -> Result<VmmProcess, Error> {
    let (stream, jailer) = match method {
        LaunchMethod::Node { socket, secret } => (connect_to_node(socket, secret)?, None),
        LaunchMethod::Listen(path) => (
            accept(path).map_err(io_error(format!("listen on {}", path.display())))?,
            None,
        ),
        LaunchMethod::Local {
            jailer,
            vmm,
            work_dir,
        } => {
            let (stream, child) = spawn(jailer, vmm, work_dir)
                .map_err(io_error(format!("start {}", jailer.display())))?;
            (stream, Some(child))
        }
    };
    let result = handshake(stream, request, vmm_fds);
    if let Some(mut jailer) = jailer {
        let output = jailer.stderr.take().map(io::read_to_string);
        let status = jailer.wait().map_err(io_error("wait for the jailer"))?;
        // A jailer that failed before the handshake could say why only here.
        if let (Err(Error::Io { .. }), Some(Ok(output))) = (&result, output)
            && !status.success()
            && !output.is_empty()
        {
            return Err(Error::Refused(output.trim_end().into()));
        }
    }
    result
}

fn connect_to_node(socket: &Path, secret: &str) -> Result<UnixStream, Error> {
    let deadline = Instant::now() + NODE_RESTART_TIMEOUT;
    let connect = || loop {
        match socket_path::connect(socket) {
            // The folder is mounted for as long as the container lives; the socket comes and goes.
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused
                ) && socket.parent().is_some_and(Path::is_dir)
                    && Instant::now() < deadline =>
            {
                thread::sleep(Duration::from_millis(200));
            }
            result => return result,
        }
    };
    let step = format!("reach husk-node at {}", socket.display());
    let stream = connect().map_err(io_error(&step))?;
    protocol::send(
        &stream,
        &AuthRequest {
            secret: secret.into(),
        },
        &[],
    )
    .map_err(io_error(step))?;
    Ok(stream)
}

fn accept(path: &Path) -> io::Result<UnixStream> {
    // A launcher that was killed while it waited has left its socket behind.
    if fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket()) {
        fs::remove_file(path)?;
    }
    let listener = socket_path::bind(path)?;
    let accepted = listener.accept();
    fs::remove_file(path)?;
    Ok(accepted?.0)
}

fn spawn(jailer: &Path, vmm: &Path, work_dir: &Path) -> io::Result<(UnixStream, Child)> {
    // The jailer leaves the VMM an orphan. As a subreaper we adopt it, and get its exit status.
    set_child_subreaper(Some(getpid()))?;
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = Command::new(jailer);
    command
        .args([
            "--pod-fd",
            "0",
            "--allow-host-network",
            "--allow-host-pid",
            "--exec-file",
        ])
        .arg(fs::canonicalize(vmm)?);
    if rustix::thread::capabilities(None)?
        .effective
        .contains(CapabilitySet::SYS_ADMIN)
    {
        command.args(["--uid", &NOBODY.to_string(), "--gid", &NOBODY.to_string()]);
    } else {
        command.arg("--unprivileged").arg(work_dir);
    }
    if in_pod() {
        command.arg("--within-pod");
    }
    // In a group of its own, a Ctrl-C cannot stop the jailer halfway.
    command.process_group(0).env_clear();
    let child = command
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    Ok((ours, child))
}

fn handshake(
    stream: UnixStream,
    request: &LaunchOptions,
    vmm_fds: VmmDescriptors,
) -> Result<VmmProcess, Error> {
    let receive = || {
        let received = protocol::receive::<JailerMessage>(&stream, None)
            .map_err(io_error("read from the jailer"))?;
        match received.message {
            JailerMessage::Refused(reason) => Err(Error::Refused(reason)),
            answer => Ok((answer, received.descriptors.into_iter())),
        }
    };
    let unexpected = || {
        Error::Refused(
            "the jailer's answer makes no sense; is it of another version of Husk?".into(),
        )
    };

    let (
        JailerMessage::Challenge {
            version: protocol::VERSION,
            nonce,
        },
        _,
    ) = receive()?
    else {
        return Err(unexpected());
    };
    let (read_end, liveness_pipe) = io::pipe().map_err(io_error("make a pipe"))?;
    let descriptors = [
        vmm_fds.stdin,
        vmm_fds.stdout,
        vmm_fds.stderr,
        vmm_fds.api,
        read_end.as_fd(),
    ];
    let sent = protocol::send(
        &stream,
        &LaunchRequest {
            nonce,
            request: request.clone(),
        },
        &descriptors,
    );
    // A refusal explains a broken connection better than the failed write does.
    let answer = receive()?;
    sent.map_err(io_error("answer the jailer"))?;
    let (
        JailerMessage::Launched {
            pid,
            confinement,
            interfaces,
        },
        mut descriptors,
    ) = answer
    else {
        return Err(unexpected());
    };
    let pidfd = descriptors.next().ok_or_else(unexpected)?;

    let resolv_conf = fs::read("/etc/resolv.conf").unwrap_or_default();
    let mut dns = Dns::new(
        &String::from_utf8_lossy(&resolv_conf),
        request.hostname.clone(),
    );
    if let Some(subdomain) = &request.subdomain {
        dns.search_subdomain(subdomain);
    }
    let responder = Responder::new(&interfaces, descriptors, dns.clone());
    if !responder.is_idle() {
        let vmm = pidfd
            .try_clone()
            .map_err(io_error("start the DHCP server"))?;
        let serve = move || {
            if let Err(error) = drop_thread_privileges().and_then(|()| responder.serve(vmm.as_fd()))
            {
                eprintln!("the guest's DHCP server has stopped: {error}");
            }
        };
        thread::Builder::new()
            .name("dhcp".into())
            .spawn(serve)
            .map_err(io_error("start the DHCP server"))?;
    }
    Ok(VmmProcess {
        pid,
        pidfd,
        confinement,
        interfaces,
        dns,
        _liveness_pipe: liveness_pipe,
    })
}

/// Linux keeps credentials for each thread. So the thread that parses the guest's packets can drop
/// its privileges while the rest of the process keeps them.
fn drop_thread_privileges() -> io::Result<()> {
    let needed = CapabilitySet::SETUID | CapabilitySet::SETGID;
    if geteuid().is_root()
        && rustix::thread::capabilities(None)?
            .effective
            .contains(needed)
    {
        let (uid, gid) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
        rustix::thread::set_thread_groups(&[])?;
        rustix::thread::set_thread_res_gid(gid, gid, gid)?;
        rustix::thread::set_thread_res_uid(uid, uid, uid)?;
    }
    let none = CapabilitySet::empty();
    rustix::thread::set_capabilities(
        None,
        CapabilitySets {
            effective: none,
            permitted: none,
            inheritable: none,
        },
    )?;
    Ok(rustix::thread::set_no_new_privs(true)?)
}
