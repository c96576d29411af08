//! The messages that pass between a guest agent, the VMM and the `husk` command.
//!
//! The protocol is the QEMU guest agent's: a JSON request, then a JSON reply on one line.
//! Commands named `husk-*` are `husk-agent`'s additions. After the reply to some of them the
//! connection carries [`frame`]s or plain bytes until it closes.

pub mod api;
pub mod chunked;
pub mod command;
pub mod frame;
pub mod modules;
pub mod network;
mod relay;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub use relay::relay;

/// The vsock port on which `husk-agent` listens. It also connects to this port of the host, to
/// announce that it has started. Only root can bind a port below 1024, so no other guest user can
/// pose as the agent.
pub const VSOCK_PORT: u32 = 703;

/// The virtio console port that the stock `qemu-guest-agent` looks for.
pub const CONSOLE_PORT: &str = "org.qemu.guest_agent.0";

/// A byte that JSON text never holds. It makes the other side drop what it has parsed so far.
pub const SENTINEL: u8 = 0xff;

/// Bytes that are base64 text in JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Base64(pub Vec<u8>);

impl Serialize for Base64 {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Base64 {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut text = String::deserialize(deserializer)?;
        // The `base64` program wraps its lines.
        if text.contains('\n') {
            text.retain(|character| !character.is_ascii_whitespace());
        }
        let bytes = BASE64_STANDARD.decode(text);
        bytes
            .map(Self)
            .map_err(|error| serde::de::Error::custom(format!("bad base64: {error}")))
    }
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    ExitCode(i32),
    Signal(i32),
}

impl Exit {
    /// A process that a signal killed has failed, although it has no exit code to say so.
    pub fn success(self) -> bool {
        self == Self::ExitCode(0)
    }

    /// The status that a shell would report. It is 0 only for a success.
    pub fn shell_status(self) -> u8 {
        let status = match self {
            Self::ExitCode(code) => code,
            Self::Signal(signal) => signal.max(0).saturating_add(128),
        };
        u8::try_from(status).unwrap_or(u8::MAX)
    }
}

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_exit_code_zero_gives_status_zero() {
        assert_eq!(Exit::ExitCode(0).shell_status(), 0);
        assert_eq!(Exit::ExitCode(42).shell_status(), 42);
        assert_eq!(Exit::Signal(9).shell_status(), 137);
        // Windows has 32-bit exit codes, and an agent may lie.
        assert_eq!(Exit::ExitCode(256).shell_status(), 255);
        assert_eq!(Exit::Signal(-128).shell_status(), 128);
        assert!(!Exit::Signal(0).success());
    }

    #[test]
    fn base64_may_be_wrapped() {
        let decoded: Base64 = serde_json::from_str(r#""aGVs\nbG8=\n""#).unwrap();
        assert_eq!(decoded.0, b"hello");
    }
}
