//! Signals to `husk run`, which mean one thing before the guest runs and another after.

use std::path::PathBuf;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use signal_hook::iterator::Signals;

use super::supervisor::News;
use crate::{registry, terminal};

pub const ENDING: [i32; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];

enum Phase {
    /// There is no guest to lose anything, and the set-up may be waiting on a jailer or a pipe.
    SettingUp {
        folder: Option<PathBuf>,
        pod_socket: Option<PathBuf>,
    },
    Running(Sender<News>),
}

pub struct SignalRouter(Arc<Mutex<Phase>>);

impl SignalRouter {
    /// As a container's first process, `husk run` gets no signal that it does not handle.
    pub fn start() -> Result<Self> {
        let mut signals = Signals::new(ENDING.iter().chain(&[SIGUSR1, SIGUSR2, SIGWINCH]))?;
        let phase = Arc::new(Mutex::new(Phase::SettingUp {
            folder: None,
            pod_socket: None,
        }));
        let router = Self(phase.clone());
        std::thread::spawn(move || {
            for signal in signals.forever() {
                match &*phase.lock().unwrap() {
                    Phase::Running(news) => drop(news.send(News::Signal(signal))),
                    Phase::SettingUp { folder, pod_socket } if ENDING.contains(&signal) => {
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

    pub fn send_to(&self, news: Sender<News>) {
        *self.0.lock().unwrap() = Phase::Running(news);
    }
}

fn is_socket(path: &std::path::Path) -> bool {
    use std::os::unix::fs::FileTypeExt;
    path.symlink_metadata()
        .is_ok_and(|metadata| metadata.file_type().is_socket())
}
