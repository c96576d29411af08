//! Accepts connections and serves each on a thread, so a slow command holds up no other.

use std::convert::Infallible;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use protocol::VSOCK_PORT;
use signal_hook::consts::SIGTERM;
use signal_hook::iterator::Signals;

use crate::commands::{self, Agent};
use crate::connection::Connection;
use crate::error::{Context, Result};
use crate::sys;

/// The agent's command line.
#[derive(Default)]
pub struct Options {
    pub disabled: Vec<String>,
    pub unix: Option<PathBuf>,
    /// This program's own init started the agent.
    pub under_init: bool,
}

pub fn serve(options: Options) -> Result<Infallible> {
    let agent = Arc::new(Agent::new(options.disabled, options.under_init));
    if options.under_init {
        exit_after_streams_on_sigterm(agent.clone())?;
    }
    if let Some(path) = options.unix {
        let listener = socket_path::bind(path.as_ref()).context(format!("listen on {path:?}"))?;
        accept_all(&agent, || Ok(Some(listener.accept()?.0.into())))
    }
    let listener = sys::vsock_listen(VSOCK_PORT).context(format!(
        "listen on vsock port {VSOCK_PORT}, which takes root, a vsock device, and the kernel \
         module vmw_vsock_virtio_transport"
    ))?;
    // The VMM refuses this connection, but learns from the attempt that the agent is up.
    thread::spawn(|| sys::vsock_connect_to_host(VSOCK_PORT));
    accept_all(&agent, || {
        // Through vsock's loopback, any user of the guest could otherwise run commands as root.
        let (socket, is_host) = sys::vsock_accept(&listener)?;
        Ok(is_host.then_some(socket))
    })
}

fn accept_all(agent: &Arc<Agent>, accept: impl Fn() -> io::Result<Option<OwnedFd>>) -> ! {
    loop {
        let started = accept().and_then(|socket| {
            let Some(socket) = socket else { return Ok(()) };
            let (agent, connection) = (agent.clone(), Connection::new(socket)?);
            thread::Builder::new()
                .spawn(move || commands::serve(&agent, connection))
                .map(drop)
        });
        if let Err(error) = started {
            // The guest is short of memory or descriptors for now, or vsock was just reset.
            eprintln!("husk-agent: cannot take a connection: {error}");
            thread::sleep(Duration::from_millis(200));
        }
    }
}

/// At shutdown init signals every process. The agent stays until the host has had the last output
/// and the exit status of the commands that it is streaming.
fn exit_after_streams_on_sigterm(agent: Arc<Agent>) -> Result<()> {
    let mut signals = Signals::new([SIGTERM]).context("handle SIGTERM")?;
    thread::spawn(move || {
        signals.forever().next();
        let _none_running = agent.streams.write();
        std::process::exit(0);
    });
    Ok(())
}
