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
    "guest-ssh-add-authorized-keys": AddAuthorizedKeys => Empty,
    "guest-set-user-password": SetUserPassword => Empty,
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
    "husk-archive-download": DownloadArchive => Empty,
    "husk-archive-upload": UploadArchive => Empty,
    "husk-forward-tcp": ForwardTcp => Empty,
    "husk-configure-network": NetworkSettings => Empty,
    "husk-mount-share": MountShare => Empty,
}

/// Mounts a virtio-fs share, in place of any that is mounted there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MountShare {
    pub tag: String,
    /// The folder is made if it is not there.
    pub path: String,
    #[serde(default)]
    pub read_only: bool,
}

macro_rules! without_fields {
    ($($name:ident),*) => {
        $(/// A command without arguments, or a reply without contents.
        #[derive(Clone, Copy, Debug, Serialize, Deserialize)]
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

/// `guest-sync`: the agent replies with `id`, which tells this reply from older ones.
#[derive(Debug, Serialize, Deserialize)]
pub struct Sync {
    pub id: i64,
}

/// Like [`Sync`], and the reply starts with [`crate::SENTINEL`].
#[derive(Debug, Serialize, Deserialize)]
pub struct SyncDelimited {
    pub id: i64,
}

/// The reply to `guest-info`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AgentInfo {
    pub version: String,
    pub supported_commands: Vec<CommandInfo>,
}

/// One command that the agent knows.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct CommandInfo {
    pub name: String,
    pub enabled: bool,
    #[serde(default)]
    pub success_response: bool,
}

/// `guest-shutdown`. It has no reply when it succeeds.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shutdown {
    #[serde(default)]
    pub mode: ShutdownMode,
}

/// What the guest does after it has shut down.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ShutdownMode {
    #[default]
    Powerdown,
    Halt,
    Reboot,
}

/// `guest-exec`: starts a program, whose result [`ExecStatus`] fetches.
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

/// Which outputs of a program to keep. QEMU 8.0 added the named modes to the original flag.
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

/// The named modes of [`Capture`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CaptureMode {
    None,
    Stdout,
    Stderr,
    Separated,
    Merged,
}

/// The reply to a command that starts a program.
#[derive(Debug, Serialize, Deserialize)]
pub struct Started {
    pub pid: i64,
}

/// `guest-exec-status`: asks whether a program has ended.
#[derive(Debug, Serialize, Deserialize)]
pub struct ExecStatus {
    pub pid: i64,
}

/// The reply to [`ExecStatus`]. All but `exited` come only once the program has ended.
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

/// `guest-file-open`. The reply is a handle for the other file commands.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileOpen {
    pub path: String,
    /// As for `fopen`; `r` if absent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<String>,
}

/// `guest-file-close`: closes a handle.
#[derive(Debug, Serialize, Deserialize)]
pub struct FileClose {
    pub handle: i64,
}

/// `guest-file-flush`: hands buffered writes to the kernel.
#[derive(Debug, Serialize, Deserialize)]
pub struct FileFlush {
    pub handle: i64,
}

/// `guest-file-read`: reads up to `count` bytes.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileRead {
    pub handle: i64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub count: Option<usize>,
}

/// The reply to [`FileRead`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct FileData {
    pub count: usize,
    #[serde(default)]
    pub buf_b64: Base64,
    pub eof: bool,
}

/// `guest-file-write`: writes the first `count` bytes, or all.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct FileWrite {
    pub handle: i64,
    pub buf_b64: Base64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub count: Option<usize>,
}

/// The reply to [`FileWrite`].
#[derive(Debug, Serialize, Deserialize)]
pub struct FileWritten {
    pub count: usize,
    pub eof: bool,
}

/// `guest-file-seek`: moves a handle's position.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileSeek {
    pub handle: i64,
    pub offset: i64,
    /// 0, 1 or 2, or `set`, `cur` or `end`.
    pub whence: Value,
}

/// The reply to [`FileSeek`].
#[derive(Debug, Serialize, Deserialize)]
pub struct FilePosition {
    pub position: u64,
    pub eof: bool,
}

/// `guest-fsfreeze-freeze-list`: freezes the file systems at these mount points, or all.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FreezeList {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mountpoints: Option<Vec<String>>,
}

/// Whether the guest's file systems take writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FreezeState {
    Thawed,
    Frozen,
}

/// `guest-ssh-add-authorized-keys`: adds to a user's `~/.ssh/authorized_keys`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AddAuthorizedKeys {
    pub username: String,
    pub keys: Vec<String>,
    /// Whether the keys that are there already are removed.
    #[serde(default)]
    pub reset: bool,
}

/// `guest-set-user-password`: sets the password of a user who exists.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SetUserPassword {
    pub username: String,
    pub password: Base64,
    /// Whether `password` is a hash, as in `/etc/shadow`.
    pub crypted: bool,
}

/// `guest-set-time`: sets the guest's clock.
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

/// The reply to [`Download`].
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

/// Reads a file, or a folder and all that it holds, as a tar archive. `Output` frames follow the
/// reply, then `Done` or `Failed`. Every entry's name starts with the last part of `path`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DownloadArchive {
    pub path: String,
}

/// Unpacks a tar archive into the folder `path`. The frames are those of [`Upload`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UploadArchive {
    pub path: String,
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
