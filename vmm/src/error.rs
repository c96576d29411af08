//! The VMM's error: a message for people, a kind for programs, and the cause behind it.

use std::error::Error as StdError;
use std::fmt::{self, Display};
use std::io;

pub use spec::ErrorKind;

/// The result of anything that the VMM does.
pub type Result<T> = std::result::Result<T, Error>;

type Source = Box<dyn StdError + Send + Sync>;

/// Something that the VMM refused to do, or failed at.
///
/// It prints as what was being done, followed by its causes: `block:root: cannot open "a": ...`.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    /// Empty where the source says it all.
    message: String,
    source: Option<Source>,
}

impl Error {
    /// An error of the kind [`ErrorKind::Invalid`].
    pub fn new(message: impl Display) -> Self {
        Self::with_kind(ErrorKind::Invalid, message)
    }

    pub fn with_kind(kind: ErrorKind, message: impl Display) -> Self {
        Self {
            kind,
            message: message.to_string(),
            source: None,
        }
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    fn caused_by(source: impl Into<Source>, message: impl Display) -> Self {
        let source = source.into();
        Self {
            kind: kind_of(&*source),
            message: message.to_string(),
            source: Some(source),
        }
    }
}

/// The kind of any error. One that is not from the host's kernel is about what the user gave us.
pub fn kind_of(error: &(dyn StdError + 'static)) -> ErrorKind {
    if let Some(error) = error.downcast_ref::<Error>() {
        error.kind
    } else if let Some(error) = error.downcast_ref::<io::Error>() {
        kind_of_io(error)
    } else if error.is::<kvm_ioctls::Error>() || error.is::<rustix::io::Errno>() {
        ErrorKind::Failed
    } else {
        error.source().map_or(ErrorKind::Invalid, kind_of)
    }
}

fn kind_of_io(error: &io::Error) -> ErrorKind {
    use io::ErrorKind::*;
    match error.kind() {
        NotFound => ErrorKind::NotFound,
        WouldBlock | ResourceBusy | AddrInUse => ErrorKind::Busy,
        TimedOut => ErrorKind::TimedOut,
        Unsupported => ErrorKind::Unsupported,
        IsADirectory | NotADirectory | InvalidFilename => ErrorKind::Invalid,
        _ if error.raw_os_error().is_some() => ErrorKind::Failed,
        _ => ErrorKind::Invalid,
    }
}

impl Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.source {
            Some(source) if self.message.is_empty() => source.fmt(out),
            Some(source) => write!(out, "{}: {source}", self.message),
            None => out.write_str(&self.message),
        }
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(self.source.as_deref()?)
    }
}

impl From<spec::Invalid> for Error {
    fn from(invalid: spec::Invalid) -> Self {
        Self::caused_by(invalid, "")
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::caused_by(error, "")
    }
}

/// Turns a failure, or a missing value, into an [`Error`] that says what was being done.
pub(crate) trait Context<T>: Sized {
    /// The error takes its kind from its cause.
    fn context(self, what: impl Display) -> Result<T>;

    /// For a cause that does not tell the kind.
    fn context_as(self, kind: ErrorKind, what: impl Display) -> Result<T> {
        self.context(what).map_err(|error| Error { kind, ..error })
    }
}

impl<T, E: Into<Source>> Context<T> for std::result::Result<T, E> {
    fn context(self, what: impl Display) -> Result<T> {
        self.map_err(|cause| Error::caused_by(cause, what))
    }
}

impl<T> Context<T> for Option<T> {
    fn context(self, problem: impl Display) -> Result<T> {
        self.ok_or_else(|| Error::new(problem))
    }
}

/// Returns an error unless the condition holds. Its kind is `Invalid`, or the one named before the
/// message: `ensure!(is_idle, Busy: "a save is under way")`.
macro_rules! ensure {
    ($condition:expr, $kind:ident: $($message:tt)+) => {
        if !$condition {
            let kind = $crate::error::ErrorKind::$kind;
            return Err($crate::error::Error::with_kind(kind, format_args!($($message)+)));
        }
    };
    ($condition:expr, $($message:tt)+) => {
        $crate::error::ensure!($condition, Invalid: $($message)+)
    };
}
pub(crate) use ensure;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kind_and_source_survive_added_context() {
        let cause = io::Error::from_raw_os_error(libc::ENOENT);
        let outcome = Err::<(), _>(cause).context("cannot open").context("drive");
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotFound);
        assert!(error.to_string().starts_with("drive: cannot open: No such"));
        let root = error.source().and_then(StdError::source).unwrap();
        assert!(root.is::<io::Error>());
    }
}
