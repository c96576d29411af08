//! Errors that say what the jailer was doing when it failed.

use std::fmt::{self, Display};

/// The result of a step of a launch.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a launch failed, as one sentence for the operator.
#[derive(Debug)]
pub struct Error(pub String);

impl Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

/// Adds what was being done to an error.
pub trait Context<T> {
    /// Turns a failure into "cannot `action`: cause".
    fn context(self, action: impl Display) -> Result<T>;
}

impl<T, E: Display> Context<T> for std::result::Result<T, E> {
    fn context(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| Error(format!("cannot {action}: {cause}")))
    }
}

/// Returns a formatted [`Error`].
macro_rules! bail {
    ($($text:tt)*) => {
        return Err($crate::error::Error(format!($($text)*)))
    };
}
pub(crate) use bail;
