//! Signals to `husk run`, which mean one thing before the guest runs and another after.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use runner::registry;
use runner::supervisor::{SupervisorHandle, TERMINATION_SIGNALS};
use signal_hook::consts::{SIGUSR1, SIGUSR2, SIGWINCH};
use signal_hook::iterator::Signals;

use crate::terminal;

/// What a signal does at present.
enum Phase {
    /// A signal ends the process at once. There is no guest to lose anything yet, and the set-up
    /// may be blocked on a jailer or a pipe.
    SettingUp {
        folder: Option<PathBuf>,
        pod_socket: Option<PathBuf>,
    },
    /// Signals go to the supervisor.
    Running(SupervisorHandle),
}

/// Receives this process's signals on a thread, and acts on them according to the phase.
pub struct SignalRouter(Arc<Mutex<Phase>>);

impl SignalRouter {
    /// Installs the handlers. They are needed from the start, since a container's first process
    /// gets no signal that it does not handle.
    pub fn start() -> Result<Self> {
        let mut signals = Signals::new(
            TERMINATION_SIGNALS
                .iter()
                .chain(&[SIGUSR1, SIGUSR2, SIGWINCH]),
        )?;
        let phase = Arc::new(Mutex::new(Phase::SettingUp {
            folder: None,
            pod_socket: None,
        }));
        let router = Self(phase.clone());
        std::thread::spawn(move || {
            for signal in signals.forever() {
                match &*phase.lock().unwrap() {
                    Phase::Running(supervisor) => {
                        supervisor.signal(signal);
                    }
                    Phase::SettingUp { folder, pod_socket }
                        if TERMINATION_SIGNALS.contains(&signal) =>
                    {
                        folder.as_deref().map(registry::release);
                        let _ = pod_socket
                            .as_ref()
                            .filter(|path| is_socket(path))
                            .map(std::fs::remove_file);
                        // A VMM that was started dies with this process.
                        terminal::exit_by_signal(signal);
                    }
                    Phase::SettingUp { .. } => {}
                }
            }
        });
        Ok(router)
    }

    /// Names what a signal during the set-up has to remove.
    pub fn remove_on_exit(&self, folder: PathBuf, pod_socket: Option<PathBuf>) {
        *self.0.lock().unwrap() = Phase::SettingUp {
            folder: Some(folder),
            pod_socket,
        };
    }

    /// Ends the set-up phase.
    pub fn send_to(&self, supervisor: SupervisorHandle) {
        *self.0.lock().unwrap() = Phase::Running(supervisor);
    }
}

fn is_socket(path: &std::path::Path) -> bool {
    use std::os::unix::fs::FileTypeExt;
    path.symlink_metadata()
        .is_ok_and(|metadata| metadata.file_type().is_socket())
}
