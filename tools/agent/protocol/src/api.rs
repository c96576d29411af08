//! The bodies of the VMM's routes under `/agent`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::command::FreezeState;
use crate::{Base64, Exit, TerminalSize};

/// The `Upgrade` token of `PUT /agent/exec-stream`, after which the connection carries frames.
pub const EXEC_UPGRADE: &str = "husk-exec-1";
/// The `Upgrade` token of `PUT /agent/forward`, after which it carries the TCP connection's bytes.
pub const FORWARD_UPGRADE: &str = "tcp";
/// The header in which `GET /agent/files` gives the file's permission bits, in octal.
pub const MODE_HEADER: &str = "Husk-File-Mode";

/// `GET /agent`
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct AgentStatus {
    pub connected: bool,
    /// Why no agent is connected.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// `husk-agent` or `qemu-guest-agent`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    pub commands: Vec<String>,
    pub disabled_commands: Vec<String>,
}

/// `PUT /agent/exec` and `PUT /agent/exec-stream`
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExecRequest {
    /// The program and its arguments. No shell reads them.
    pub command: Vec<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub working_dir: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// Not for a stream.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stdin: Option<Base64>,
    /// Only for a stream.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tty: Option<TerminalSize>,
}

/// The answer to `PUT /agent/exec`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExecOutcome {
    pub success: bool,
    #[serde(flatten)]
    pub exit: Exit,
    pub stdout: Base64,
    pub stderr: Base64,
    /// The output was longer than the limit, and its end is missing.
    pub truncated: bool,
}

/// `PUT /agent/filesystems`
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FreezeRequest {
    pub state: FreezeState,
}

/// The body of an error under `/agent`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    pub fault_message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<FaultKind>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FaultKind {
    BadRequest,
    /// No agent is there, or it does not answer.
    Unreachable,
    /// The agent answers, but the work was not done by the deadline.
    TimedOut,
    /// The agent broke the protocol or a size limit.
    BadReply,
    Disabled,
    Unsupported,
    /// The file or program does not exist in the guest.
    NotFound,
    /// The path names a folder in the guest.
    IsFolder,
    /// The guest tried and failed.
    Failed,
}
