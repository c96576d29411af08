//! Runs programs in the guest, through its agent, with no streaming.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use client::{AGENT_TIMEOUT, Client, agent_route};
use protocol::api::{ExecOutcome, ExecRequest, FaultKind};
use serde::{Deserialize, Serialize};

use crate::text::sanitize;

/// How the commands in a VM are run, unless they are told otherwise. An OCI image says this.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessDefaults {
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub working_dir: Option<String>,
}

impl ProcessDefaults {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Fills in what `request` leaves open.
    pub fn apply_to(&self, mut request: ExecRequest) -> ExecRequest {
        let mut env = self.env.clone();
        env.append(&mut request.env);
        ExecRequest {
            env,
            user: request.user.or(self.user.clone()),
            working_dir: request.working_dir.or(self.working_dir.clone()),
            ..request
        }
    }
}

impl From<ExecRequest> for ProcessDefaults {
    fn from(request: ExecRequest) -> Self {
        Self {
            env: request.env,
            user: request.user,
            working_dir: request.working_dir,
        }
    }
}

/// The guest could not start a program, as opposed to the program failing.
#[derive(Debug)]
pub struct SpawnError {
    message: String,
    is_missing: bool,
}

impl SpawnError {
    /// The exit status that a shell gives in this case.
    pub fn status(&self) -> u8 {
        if self.is_missing { 127 } else { 126 }
    }

    /// Turns the agent's refusal to run a program into this type. Other errors stay as they are.
    pub fn from_agent_error(error: client::Error) -> anyhow::Error {
        match error.agent_kind() {
            Some(kind @ (FaultKind::NotFound | FaultKind::IsFolder | FaultKind::Failed)) => Self {
                message: error.to_string(),
                is_missing: kind == FaultKind::NotFound,
            }
            .into(),
            _ => error.into(),
        }
    }
}

impl Display for SpawnError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for SpawnError {}

/// Runs a command to its end, and collects its output. Any agent can do this.
pub fn exec_buffered(
    api: &Client,
    request: &ExecRequest,
    timeout: Duration,
) -> client::Result<ExecOutcome> {
    api.put(&agent_route("/exec", timeout, &[]), request)?
        .json()
}

/// Runs one of the guest's own programs on Husk's behalf, and gives its output. It must succeed.
pub fn run_helper(api: &Client, words: &[&str]) -> Result<Vec<u8>> {
    let command = words.iter().copied().map(String::from).collect();
    let outcome = exec_buffered(
        api,
        &ExecRequest {
            command,
            ..ExecRequest::default()
        },
        AGENT_TIMEOUT,
    )
    .with_context(|| format!("this needs {} in the guest", words[0]))?;
    let errors = sanitize(String::from_utf8_lossy(&outcome.stderr.0).trim());
    ensure!(
        outcome.success,
        "{} failed in the guest: {errors}",
        words[0]
    );
    ensure!(
        !outcome.truncated,
        "the output of {} is over 16 MiB",
        words[0]
    );
    Ok(outcome.stdout.0)
}
