//! The socket at which a container presents its secret.
//!
//! Nothing that a container sends reaches the jailer's command line. The jailer gets the
//! connection, and learns from the kernel who is at the other end.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use launcher::protocol::{self, Answer, Knock};
use rustix::net::sockopt::socket_peercred;

use crate::state::{self, POD_FOLDER, POD_SOCKET, State};

const KNOCK_PATIENCE: Duration = Duration::from_secs(10);
const CLOSING_PATIENCE: Duration = Duration::from_secs(20);
/// Counted for each container, so that none can keep the others out.
const VISITS_PER_CONTAINER: usize = 4;

/// A container, known by its PID namespace.
type Visitor = Option<PathBuf>;

pub struct Door {
    state: Arc<State>,
    socket: PathBuf,
    jailer: PathBuf,
    vmm: PathBuf,
    visitors: Mutex<Vec<Visitor>>,
}

/// Counts as a visit for as long as it lives.
struct Visit(Arc<Door>, Visitor);

impl Visit {
    fn attend(self, stream: &UnixStream, pid: i32) {
        self.0.answer(stream, pid);
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        let mut visitors = self.0.visitors();
        if let Some(index) = visitors.iter().position(|visitor| *visitor == self.1) {
            visitors.swap_remove(index);
        }
    }
}

impl Door {
    /// Starts to answer, on threads of its own.
    pub fn open(state: Arc<State>, jailer: PathBuf, vmm: PathBuf) -> io::Result<Arc<Self>> {
        let socket = state.folder.join(POD_FOLDER).join(POD_SOCKET);
        let listener = state::listen(&socket, 0o666)?;
        let door = Arc::new(Self {
            state,
            socket,
            jailer,
            vmm,
            visitors: Mutex::default(),
        });
        let shared = Arc::clone(&door);
        thread::Builder::new().spawn(move || {
            for stream in listener.incoming() {
                if let Err(error) = stream.and_then(|stream| shared.admit(stream)) {
                    eprintln!("husk-node: cannot take a pod's connection: {error}");
                    thread::sleep(Duration::from_millis(100));
                }
            }
        })?;
        Ok(door)
    }

    /// Lets jailers finish, so that none is killed with a pod's network half set up.
    pub fn close(&self) {
        // Launchers wait for the socket to come back.
        let _ = state::remove(&self.socket);
        let deadline = Instant::now() + CLOSING_PATIENCE;
        while !self.visitors().is_empty() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(50));
        }
    }

    fn visitors(&self) -> MutexGuard<'_, Vec<Visitor>> {
        self.visitors.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn admit(self: &Arc<Self>, stream: UnixStream) -> io::Result<()> {
        let pid = socket_peercred(&stream)?.pid.as_raw_pid();
        let visitor = fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
        let mut visitors = self.visitors();
        if visitors.iter().filter(|other| **other == visitor).count() >= VISITS_PER_CONTAINER {
            refuse(&stream, "this container is starting too many VMs at once");
            return Ok(());
        }
        visitors.push(visitor.clone());
        drop(visitors);
        let visit = Visit(Arc::clone(self), visitor);
        thread::Builder::new()
            .spawn(move || visit.attend(&stream, pid))
            .map(drop)
    }

    fn answer(&self, stream: &UnixStream, pid: i32) {
        let deadline = Instant::now() + KNOCK_PATIENCE;
        let slot = protocol::receive::<Knock>(stream, Some(deadline))
            .ok()
            .and_then(|knock| self.state.secrets.verify(&knock.message.secret));
        let Some(slot) = slot else {
            return refuse(
                stream,
                "husk-node does not know this secret; the container must request husk.io/kvm",
            );
        };
        match self.run_jailer(stream) {
            Ok(()) => eprintln!("husk-node: started a VM for process {pid}, in slot {slot}"),
            Err(error) => {
                let why = error.to_string();
                eprintln!("husk-node: no VM for process {pid}, in slot {slot}: {why:?}");
                // The launcher reads this only if the jailer has not explained itself.
                refuse(stream, &why);
            }
        }
    }

    fn run_jailer(&self, stream: &UnixStream) -> io::Result<()> {
        let output = Command::new(&self.jailer)
            .args(["--pod-fd", "0", "--exec-file"])
            .arg(&self.vmm)
            .env_clear()
            .stdin(OwnedFd::from(stream.try_clone()?))
            .stdout(Stdio::null())
            .output()
            .map_err(state::at(&self.jailer))?;
        if output.status.success() {
            return Ok(());
        }
        let said = String::from_utf8_lossy(&output.stderr);
        Err(io::Error::other(format!(
            "{} ({})",
            said.trim_end(),
            output.status
        )))
    }
}

fn refuse(stream: &UnixStream, why: &str) {
    // One that has hung up, or does not read, goes without the reason.
    let _ = stream.set_nonblocking(true);
    let _ = protocol::send(stream, &Answer::Refused(why.to_owned()), &[]);
}

/// Presents a secret as a launcher would, and returns the refusal.
pub fn knock(socket: &Path, secret: &str) -> io::Result<String> {
    let stream = UnixStream::connect(socket)?;
    protocol::send(
        &stream,
        &Knock {
            secret: secret.to_owned(),
        },
        &[],
    )?;
    match protocol::receive::<Answer>(&stream, Some(Instant::now() + KNOCK_PATIENCE))?.message {
        Answer::Refused(why) => Ok(why),
        _ => Err(io::Error::other("the secret was accepted")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_issued_secret_reaches_the_jailer_also_after_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        let secret = State::claim(folder.path())
            .unwrap()
            .secrets
            .issue(1)
            .unwrap();
        let state = Arc::new(State::claim(folder.path()).unwrap());
        assert!(State::claim(folder.path()).is_err());
        let door = Door::open(state, "/no/jailer".into(), "/no/vmm".into()).unwrap();
        assert!(
            knock(&door.socket, "1.0")
                .unwrap()
                .contains("does not know this secret")
        );
        assert!(knock(&door.socket, &secret).unwrap().contains("/no/jailer"));
    }

    #[test]
    fn idle_connections_are_limited() {
        let folder = tempfile::tempdir().unwrap();
        let state = Arc::new(State::claim(folder.path()).unwrap());
        let door = Door::open(state, "/no/jailer".into(), "/no/vmm".into()).unwrap();
        let connect = |_| UnixStream::connect(&door.socket).unwrap();
        let idle: Vec<UnixStream> = (0..=VISITS_PER_CONTAINER).map(connect).collect();
        let answer = protocol::receive::<Answer>(&idle[VISITS_PER_CONTAINER], None).unwrap();
        assert!(matches!(answer.message, Answer::Refused(why) if why.contains("too many")));
    }
}
