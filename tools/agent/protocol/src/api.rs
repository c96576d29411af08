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

/// The answer to `GET /agent`: whether an agent is there, and what it can do.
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

/// The body of `PUT /agent/exec` and `PUT /agent/exec-stream`: a program to run in the guest.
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

/// The body of `PUT /agent/filesystems`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FreezeRequest {
    pub state: FreezeState,
    /// With `frozen`: the VMM thaws the guest after this long, unless someone else has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub thaw_after_ms: Option<u64>,
}

/// The answer to `GET /agent/filesystems`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FreezeStatus {
    pub state: FreezeState,
}

/// The body of `PUT /agent/credentials`: how one user logs in. What is absent stays as it is.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UserCredentials {
    pub user: String,
    /// They replace all of the user's authorized keys.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ssh_keys: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub password: Option<String>,
}

/// The body of an error under `/agent`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    pub fault_message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<FaultKind>,
}

/// Why a route under `/agent` failed.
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
