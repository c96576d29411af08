//! Why a call to the agent failed.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind};

use protocol::api::FaultKind;
use protocol::command::{Command, DownloadArchive, Failure};

/// The result of a call to the agent.
pub type Result<T> = std::result::Result<T, Error>;

/// A failed call. Its kind decides the status of the HTTP response.
#[derive(Debug)]
pub struct Error {
    pub kind: FaultKind,
    pub message: String,
}

impl Error {
    pub fn new(kind: FaultKind, message: impl Display) -> Self {
        Self {
            kind,
            message: message.to_string(),
        }
    }

    pub fn bad_request(message: impl Display) -> Self {
        Self::new(FaultKind::BadRequest, message)
    }

    pub fn bad_reply(problem: impl Display) -> Self {
        let problem = sanitize(&problem.to_string());
        Self::new(
            FaultKind::BadReply,
            format_args!("the guest agent's reply is wrong: {problem}"),
        )
    }

    /// What the agent's refusal of `command` means.
    pub fn refused(command: &str, failure: &Failure) -> Self {
        let reason = sanitize(&failure.desc);
        // The stock agent tells these apart only by its messages, which vary with its version.
        if reason.contains(&format!("ommand {command} has been disabled")) {
            let message = format_args!("the guest agent has disabled {command} ({reason})");
            return Self::new(FaultKind::Disabled, message);
        }
        if failure.class == "CommandNotFound" {
            let message = format_args!("the guest's agent does not have the command {command}");
            return Self::new(FaultKind::Unsupported, message);
        }
        let kind = match failure.errno {
            Some(libc::ENOENT) => FaultKind::NotFound,
            Some(libc::EISDIR) => FaultKind::IsFolder,
            Some(libc::EOPNOTSUPP) if command == DownloadArchive::NAME => FaultKind::Unsupported,
            None if reason.contains("No such file or directory") => FaultKind::NotFound,
            None if reason.ends_with("Is a directory") => FaultKind::IsFolder,
            _ => FaultKind::Failed,
        };
        Self::new(kind, reason)
    }

    /// Whether a stock command may do what one of `husk-agent`'s own would not.
    pub fn allows_fallback(&self) -> bool {
        matches!(self.kind, FaultKind::Unsupported | FaultKind::Disabled)
    }
}

/// For errors on the connection to the agent.
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let message = match error.kind() {
            ErrorKind::InvalidData => return Self::bad_reply(error),
            ErrorKind::TimedOut => "the guest agent did not answer in time".into(),
            ErrorKind::UnexpectedEof => "the guest agent closed the connection".into(),
            _ => format!("the connection to the guest agent failed: {error}"),
        };
        Self {
            kind: FaultKind::Unreachable,
            message,
        }
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

/// Makes text from the guest fit for a log or a terminal: short, and without control characters.
pub fn sanitize(text: &str) -> String {
    text.chars()
        .take(1000)
        .map(|c| if c.is_control() { ' ' } else { c })
        .collect()
}
