//! Errors that name the step that failed.

use std::fmt::{self, Display};

pub type Result<T> = std::result::Result<T, Error>;

/// A sentence for the operator.
#[derive(Debug)]
pub struct Error(pub String);

impl Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

pub trait Step<T> {
    /// Turns a failure into "cannot `step`: cause".
    fn step(self, step: impl Display) -> Result<T>;
}

impl<T, E: Display> Step<T> for std::result::Result<T, E> {
    fn step(self, step: impl Display) -> Result<T> {
        self.map_err(|cause| Error(format!("cannot {step}: {cause}")))
    }
}

/// Returns a formatted [`Error`].
macro_rules! refuse {
    ($($text:tt)*) => {
        return Err($crate::error::Error(format!($($text)*)))
    };
}
pub(crate) use refuse;
