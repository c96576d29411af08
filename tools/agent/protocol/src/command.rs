//! The agent's commands, with their arguments and replies.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::network::NetworkSettings;
use crate::{Base64, TerminalSize};

/// The arguments of one command.
pub trait Command: Serialize + DeserializeOwned {
    const NAME: &'static str;
    type Reply: Serialize + DeserializeOwned;
}

macro_rules! commands {
    ($($name:literal: $command:ty => $reply:ty,)*) => {
        $(impl Command for $command {
            const NAME: &'static str = $name;
            type Reply = $reply;
        })*
    };
}

commands! {
    "guest-sync": Sync => i64,
    "guest-sync-delimited": SyncDelimited => i64,
    "guest-ping": Ping => Empty,
    "guest-info": Info => AgentInfo,
    "guest-shutdown": Shutdown => Empty,
    "guest-exec": Exec => Started,
    "guest-exec-status": ExecStatus => ExecState,
    "guest-file-open": FileOpen => i64,
    "guest-file-close": FileClose => Empty,
    "guest-file-read": FileRead => FileData,
    "guest-file-write": FileWrite => FileWritten,
    "guest-file-seek": FileSeek => FilePosition,
    "guest-file-flush": FileFlush => Empty,
    "guest-fsfreeze-status": FreezeStatus => FreezeState,
    "guest-fsfreeze-freeze": Freeze => u32,
    "guest-fsfreeze-freeze-list": FreezeList => u32,
    "guest-fsfreeze-thaw": Thaw => u32,
    "guest-get-time": GetTime => i64,
    "guest-set-time": SetTime => Empty,
    // The host passes these replies on as they are, so newer agents' fields reach the user.
    "guest-get-osinfo": GetOsInfo => Value,
    "guest-get-host-name": GetHostName => Value,
    "guest-get-fsinfo": GetFilesystems => Value,
    "guest-get-users": GetUsers => Value,
    "guest-get-timezone": GetTimezone => Value,
    "guest-network-get-interfaces": GetInterfaces => Value,
    "husk-exec-stream": ExecStream => Started,
    "husk-file-download": Download => FileFacts,
    "husk-file-upload": Upload => Empty,
    "husk-forward-tcp": ForwardTcp => Empty,
    "husk-configure-network": NetworkSettings => Empty,
}

macro_rules! without_fields {
    ($($name:ident),*) => {
        $(#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
        pub struct $name {})*
    };
}

without_fields!(Empty, Ping, Info, FreezeStatus, Freeze, Thaw, GetTime);
without_fields!(
    GetOsInfo,
    GetHostName,
    GetFilesystems,
    GetUsers,
    GetTimezone,
    GetInterfaces
);

/// The `error` member of a reply.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub class: String,
    pub desc: String,
    /// The guest's error number. Only `husk-agent` sends it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub errno: Option<i32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Sync {
    pub id: i64,
}

/// Like [`Sync`], and the reply starts with [`crate::SENTINEL`].
#[derive(Debug, Serialize, Deserialize)]
pub struct SyncDelimited {
    pub id: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AgentInfo {
    pub version: String,
    pub supported_commands: Vec<CommandInfo>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct CommandInfo {
    pub name: String,
    pub enabled: bool,
    #[serde(default)]
    pub success_response: bool,
}

/// Has no reply when it succeeds.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shutdown {
    #[serde(default)]
    pub mode: ShutdownMode,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ShutdownMode {
    #[default]
    Powerdown,
    Halt,
    Reboot,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Exec {
    pub path: String,
    #[serde(default)]
    pub arg: Vec<String>,
    /// `NAME=VALUE` entries that replace the agent's environment.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub env: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input_data: Option<Base64>,
    #[serde(default)]
    pub capture_output: Capture,
}

/// QEMU 8.0 added the named modes to the original flag.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Capture {
    Flag(bool),
    Mode(CaptureMode),
}

impl Default for Capture {
    fn default() -> Self {
        Self::Flag(false)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CaptureMode {
    None,
    Stdout,
    Stderr,
    Separated,
    Merged,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Started {
    pub pid: i64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ExecStatus {
    pub pid: i64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct ExecState {
    pub exited: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exitcode: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub out_data: Option<Base64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub err_data: Option<Base64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub out_truncated: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub err_truncated: Option<bool>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileOpen {
    pub path: String,
    /// As for `fopen`; `r` if absent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FileClose {
    pub handle: i64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FileFlush {
    pub handle: i64,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileRead {
    pub handle: i64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub count: Option<usize>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct FileData {
    pub count: usize,
    #[serde(default)]
    pub buf_b64: Base64,
    pub eof: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct FileWrite {
    pub handle: i64,
    pub buf_b64: Base64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub count: Option<usize>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FileWritten {
    pub count: usize,
    pub eof: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileSeek {
    pub handle: i64,
    pub offset: i64,
    /// 0, 1 or 2, or `set`, `cur` or `end`.
    pub whence: Value,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FilePosition {
    pub position: u64,
    pub eof: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FreezeList {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mountpoints: Option<Vec<String>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FreezeState {
    Thawed,
    Frozen,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SetTime {
    /// Nanoseconds since 1970. If absent, the time is read from the guest's RTC.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time: Option<i64>,
}

/// Runs a program. Frames follow the reply, and `Exit` is the agent's last.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExecStream {
    pub path: String,
    #[serde(default)]
    pub arg: Vec<String>,
    /// `NAME=VALUE` entries that are added to the agent's environment.
    #[serde(default)]
    pub env: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
    /// `USER` or `USER:GROUP`, by name or number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tty: Option<TerminalSize>,
}

/// Reads a file. `Output` frames follow the reply, then `Done` or `Failed`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Download {
    pub path: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FileFacts {
    /// The permission bits.
    pub mode: u32,
}

/// Writes a file from the `Input` frames that follow the reply. After `EndOfInput` the agent
/// answers `Done` or `Failed`. A regular file is replaced whole or not at all.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Upload {
    pub path: String,
    /// The permission bits of a file that does not exist yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<u32>,
}

/// Connects to a TCP port from inside the guest. That connection's bytes follow the reply.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ForwardTcp {
    /// The guest's loopback address, of either family, if absent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<std::net::IpAddr>,
    pub port: u16,
}
