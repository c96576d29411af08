//! The error that a command reports to the host.

use std::fmt::{self, Display};
use std::io;

use protocol::command::Failure;

/// The result of one of the agent's commands.
pub type Result<T> = std::result::Result<T, Error>;

/// A failed command, in the form in which its reply reports it.
#[derive(Debug)]
pub struct Error(pub Failure);

impl Error {
    pub fn new(description: impl Into<String>) -> Self {
        Self(Failure {
            class: "GenericError".into(),
            desc: description.into(),
            errno: None,
        })
    }

    /// For a command that is unknown or disabled.
    pub fn command_not_found(description: String) -> Self {
        Self(Failure {
            class: "CommandNotFound".into(),
            desc: description,
            errno: None,
        })
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0.desc)
    }
}

/// Adds what was being done to an error of the system.
pub trait Context<T> {
    /// Puts "cannot ACTION" before the system's reason.
    fn context(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| {
            let cause = cause.into();
            let mut error = Error::new(format!("cannot {action}: {cause}"));
            error.0.errno = cause.raw_os_error();
            error
        })
    }
}
