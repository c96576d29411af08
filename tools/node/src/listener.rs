//! The socket on which a container asks for a VM, with the secret that it was allocated.
//!
//! Nothing that a container sends reaches the jailer's command line. The jailer gets the
//! connection, and learns from the kernel who is at the other end.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use launcher::protocol::{self, AuthRequest, JailerMessage};
use rustix::net::sockopt::socket_peercred;

use crate::files;
use crate::state::{POD_FOLDER, POD_SOCKET, StateDir};

const AUTH_TIMEOUT: Duration = Duration::from_secs(10);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(20);
/// The limit is for each container, so that one cannot use up the threads that others need.
const MAX_PENDING_PER_CONTAINER: usize = 4;

/// A container, known by its PID namespace.
type ContainerId = Option<PathBuf>;

/// Listens for pods' launchers, checks their secrets, and starts a jailer for each.
pub struct LaunchListener {
    state: Arc<StateDir>,
    socket: PathBuf,
    jailer: Jailer,
    pending: Mutex<Vec<ContainerId>>,
}

/// A connection that is being served. It counts against its container's limit until it is dropped.
struct PendingLaunch(Arc<LaunchListener>, ContainerId);

impl PendingLaunch {
    fn serve(self, stream: &UnixStream, pid: i32) {
        self.0.serve_connection(stream, pid);
    }
}

impl Drop for PendingLaunch {
    fn drop(&mut self) {
        let mut pending = self.0.pending();
        if let Some(index) = pending.iter().position(|container| *container == self.1) {
            pending.swap_remove(index);
        }
    }
}

impl LaunchListener {
    /// Binds the socket, and serves it on threads of its own.
    pub fn open(state: Arc<StateDir>, jailer: Jailer) -> io::Result<Arc<Self>> {
        let folder = state.folder.join(POD_FOLDER);
        let socket = folder.join(POD_SOCKET);
        // The socket takes its label from the folder.
        if let Err(error) = files::label_for_containers(&folder) {
            eprintln!("husk-node: SELinux may keep pods from the socket: cannot label {error}");
        }
        let unix_listener = files::listen(&socket, 0o666)?;
        let listener = Arc::new(Self {
            state,
            socket,
            jailer,
            pending: Mutex::default(),
        });
        let shared = Arc::clone(&listener);
        thread::Builder::new().spawn(move || {
            for stream in unix_listener.incoming() {
                if let Err(error) = stream.and_then(|stream| shared.accept(stream)) {
                    eprintln!("husk-node: cannot take a pod's connection: {error}");
                    thread::sleep(Duration::from_millis(100));
                }
            }
        })?;
        Ok(listener)
    }

    /// Lets jailers finish, so that none is killed with a pod's network half set up.
    pub fn close(&self) {
        // Launchers wait for the socket to come back.
        let _ = files::remove(&self.socket);
        let deadline = Instant::now() + SHUTDOWN_TIMEOUT;
        while !self.pending().is_empty() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(50));
        }
    }

    fn pending(&self) -> MutexGuard<'_, Vec<ContainerId>> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn accept(self: &Arc<Self>, stream: UnixStream) -> io::Result<()> {
        let pid = socket_peercred(&stream)?.pid.as_raw_pid();
        let container = fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
        let mut pending = self.pending();
        if pending.iter().filter(|other| **other == container).count() >= MAX_PENDING_PER_CONTAINER
        {
            send_refusal(&stream, "this container is starting too many VMs at once");
            return Ok(());
        }
        pending.push(container.clone());
        drop(pending);
        let launch = PendingLaunch(Arc::clone(self), container);
        thread::Builder::new()
            .spawn(move || launch.serve(&stream, pid))
            .map(drop)
    }

    fn serve_connection(&self, stream: &UnixStream, pid: i32) {
        let deadline = Instant::now() + AUTH_TIMEOUT;
        let slots = protocol::receive::<AuthRequest>(stream, Some(deadline))
            .map(|auth| self.state.secrets.verify(&auth.message.secret))
            .unwrap_or_default();
        let Some(first) = slots.first() else {
            return send_refusal(
                stream,
                "husk-node does not know this secret; the container must request husk.io/kvm",
            );
        };
        match self.launch(stream, &slots) {
            Ok(slot) => eprintln!("husk-node: started a VM for process {pid}, in slot {slot}"),
            Err(error) => {
                let why = error.to_string();
                eprintln!("husk-node: no VM for process {pid}, in slot {first}: {why:?}");
                // The launcher reads this only if the jailer has not explained itself.
                send_refusal(stream, &why);
            }
        }
    }

    /// Starts a VM in one of `slots`, and returns which.
    fn launch(&self, stream: &UnixStream, slots: &[u16]) -> io::Result<u16> {
        let (slot, lock) = self.state.slot_locks.acquire(slots)?.ok_or_else(|| {
            io::Error::other(format!(
                "each slot of this container has a VM already; it requested {} of husk.io/kvm",
                slots.len()
            ))
        })?;
        let metrics_socket = self.state.metrics_socket(slot);
        self.jailer
            .run(stream, lock, &metrics_socket)
            .map(|()| slot)
    }
}

/// How to run `husk-jailer`.
pub struct Jailer {
    pub program: PathBuf,
    pub vmm: PathBuf,
    pub keep_label: bool,
}

impl Jailer {
    /// Hands it the pod's connection, and the lock that the VMM is to hold.
    fn run(&self, stream: &UnixStream, slot_lock: File, metrics_socket: &Path) -> io::Result<()> {
        let output = Command::new(&self.program)
            .args(["--pod-fd", "0", "--hold-fd", "1", "--exec-file"])
            .arg(&self.vmm)
            .arg("--metrics-sock")
            .arg(metrics_socket)
            .args(self.keep_label.then_some("--keep-label"))
            .env_clear()
            .stdin(OwnedFd::from(stream.try_clone()?))
            .stdout(slot_lock)
            .output()
            .map_err(files::at(&self.program))?;
        if output.status.success() {
            return Ok(());
        }
        let message = String::from_utf8_lossy(&output.stderr);
        Err(io::Error::other(format!(
            "{} ({})",
            message.trim_end(),
            output.status
        )))
    }
}

fn send_refusal(stream: &UnixStream, why: &str) {
    // A client that has hung up, or does not read, must not block us. It just misses the reason.
    let _ = stream.set_nonblocking(true);
    let _ = protocol::send(stream, &JailerMessage::Refused(why.to_owned()), &[]);
}

/// Presents a secret as a launcher would, and returns the refusal.
pub fn try_secret(socket: &Path, secret: &str) -> io::Result<String> {
    let stream = socket_path::connect(socket)?;
    protocol::send(
        &stream,
        &AuthRequest {
            secret: secret.to_owned(),
        },
        &[],
    )?;
    match protocol::receive::<JailerMessage>(&stream, Some(Instant::now() + AUTH_TIMEOUT))?.message
    {
        JailerMessage::Refused(why) => Ok(why),
        _ => Err(io::Error::other("the secret was accepted")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn missing_jailer() -> Jailer {
        Jailer {
            program: "/no/jailer".into(),
            vmm: "/no/vmm".into(),
            keep_label: false,
        }
    }

    #[test]
    fn only_an_issued_secret_reaches_the_jailer_also_after_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        let secret = StateDir::claim(folder.path())
            .unwrap()
            .secrets
            .issue(&[1])
            .unwrap();
        let state = Arc::new(StateDir::claim(folder.path()).unwrap());
        assert!(StateDir::claim(folder.path()).is_err());
        let listener = LaunchListener::open(state, missing_jailer()).unwrap();
        assert!(
            try_secret(&listener.socket, "1.0")
                .unwrap()
                .contains("does not know this secret")
        );
        assert!(
            try_secret(&listener.socket, &secret)
                .unwrap()
                .contains("/no/jailer")
        );
    }

    #[test]
    fn idle_connections_are_limited() {
        let folder = tempfile::tempdir().unwrap();
        let state = Arc::new(StateDir::claim(folder.path()).unwrap());
        let listener = LaunchListener::open(state, missing_jailer()).unwrap();
        let connect = |_| UnixStream::connect(&listener.socket).unwrap();
        let idle: Vec<UnixStream> = (0..=MAX_PENDING_PER_CONTAINER).map(connect).collect();
        let reply =
            protocol::receive::<JailerMessage>(&idle[MAX_PENDING_PER_CONTAINER], None).unwrap();
        assert!(matches!(reply.message, JailerMessage::Refused(why) if why.contains("too many")));
    }
}
