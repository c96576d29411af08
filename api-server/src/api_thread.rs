//! The thread that accepts API connections and starts the periodic work, such as metrics.

use std::io::Write;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use spec::ExitReason;
use vmm::Exit;
use vmm::seccomp::{Filter, Seccomp};

use crate::http::Server;
use crate::routes::Api;

/// How long a client of the metrics socket may keep the next one waiting.
const METRICS_TIMEOUT: Duration = Duration::from_secs(5);

/// What the API thread needs. It reads no request until every thread has its seccomp filter.
pub struct ApiThread {
    pub api: Arc<Api>,
    pub server: Arc<Server>,
    /// `None` with `--no-api`.
    pub listener: Option<UnixListener>,
    pub metrics_listener: Option<UnixListener>,
    pub seccomp: Seccomp,
    /// Gets a message once the control thread is confined and has started the VM of a config file.
    /// It is disconnected if either fails.
    pub ready: mpsc::Receiver<()>,
}

impl ApiThread {
    /// Runs in a process that waits to be configured through the API.
    pub fn run_without_vm(mut self) {
        if self.confine() && self.ready.recv().is_ok() {
            self.start_background_work();
            self.serve();
        }
    }

    /// Runs in a process that boots from a config file. The filter is loaded after the boot, so
    /// that the two do not compete for a CPU.
    pub fn run_after_boot(mut self) {
        if self.ready.recv().is_ok() && self.confine() {
            self.start_background_work();
            self.serve();
        }
    }

    /// Loads the thread's filter. A failure ends the VM, and gives `false`.
    fn confine(&self) -> bool {
        let end = |error| self.api.vm.end(Exit::new(ExitReason::Failure, error));
        self.seccomp.confine(Filter::Api).map_err(end).is_ok()
    }

    fn start_background_work(&mut self) {
        if let Some(listener) = self.metrics_listener.take() {
            let (api, builder) = (self.api.clone(), thread::Builder::new());
            let serve = move || serve_metrics(&listener, &api);
            if let Err(error) = builder.name("metrics".into()).spawn(serve) {
                log::warn!("cannot start the thread for the metrics socket: {error}");
            }
        }
        self.api.flush_metrics_regularly();
        self.api.agent.watch_announcements(&self.api.vm);
    }

    fn serve(&self) {
        if let Some(listener) = &self.listener {
            self.server.serve(listener, &self.api);
        }
    }
}

/// Sends each client the metrics, and hangs up. Nothing is read, so a client can do nothing else.
fn serve_metrics(listener: &UnixListener, api: &Api) {
    let _ = listener.set_nonblocking(false);
    for client in listener.incoming() {
        let Ok(mut client) = client else {
            // Out of descriptors, probably. The client stays queued until there are some.
            thread::sleep(METRICS_TIMEOUT);
            continue;
        };
        let _ = client
            .set_write_timeout(Some(METRICS_TIMEOUT))
            .and_then(|()| client.write_all(api.prometheus_metrics().as_bytes()));
    }
}
