//! `guest-shutdown`: powers the guest off, halts it or reboots it.

use std::io::ErrorKind;
use std::process::{Command, Stdio};

use protocol::command::{Shutdown, ShutdownMode};

use super::Agent;
use crate::error::{Context, Error, Result};
use crate::init;

pub fn shutdown(agent: &Agent, Shutdown { mode }: Shutdown) -> Result<()> {
    if agent.under_init {
        return init::request(mode).context("signal init");
    }
    let name = match mode {
        ShutdownMode::Powerdown => "poweroff",
        ShutdownMode::Halt => "halt",
        ShutdownMode::Reboot => "reboot",
    };
    // systemd, System V init, OpenRC and BusyBox all have these. `PATH` may lack their folder.
    let run = |program: &str| Command::new(program).stdin(Stdio::null()).output();
    let output = match run(&format!("/sbin/{name}")) {
        Err(error) if error.kind() == ErrorKind::NotFound => run(name),
        output => output,
    };
    let output = output.context(format!("run {name}"))?;
    if output.status.success() {
        return Ok(());
    }
    let reason = String::from_utf8_lossy(&output.stderr);
    Err(Error::new(format!(
        "{name} ended with {}: {}",
        output.status,
        reason.trim()
    )))
}
