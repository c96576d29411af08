//! Why a call failed.

use std::io;
use std::path::PathBuf;

use protocol::api::FaultKind;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use spec::ErrorKind;

/// The result of a call to the VMM.
pub type Result<T> = std::result::Result<T, Error>;

/// A call that the VMM refused, or that got no usable answer.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot reach the VM at {}", socket.display())]
    Connect { socket: PathBuf, source: io::Error },
    #[error("the VMM does not answer")]
    TimedOut,
    #[error("the VMM ended without answering")]
    Disconnected,
    #[error("cannot understand the VMM's answer")]
    BadResponse(#[source] Box<dyn std::error::Error + Send + Sync>),
    #[error(transparent)]
    Api(#[from] ApiError),
    /// The request's body could not be made, or the answer's could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// An answer with an error status.
#[derive(Debug, Deserialize, thiserror::Error)]
#[error("{fault_message}")]
pub struct ApiError {
    /// What went wrong, for people.
    pub fault_message: String,
    /// Kept as text, since the agent's routes have other kinds than the rest.
    #[serde(default)]
    pub(crate) kind: Option<String>,
}

impl Error {
    /// The kind that the VMM gave its refusal.
    pub fn kind(&self) -> Option<ErrorKind> {
        self.parse_kind()
    }

    /// The kind that a route under `/agent` gave its refusal.
    pub fn agent_kind(&self) -> Option<FaultKind> {
        self.parse_kind()
    }

    fn parse_kind<T: DeserializeOwned>(&self) -> Option<T> {
        match self {
            Self::Api(error) => serde_json::from_value(error.kind.as_deref()?.into()).ok(),
            _ => None,
        }
    }

    pub(crate) fn bad_response(cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self::BadResponse(cause.into())
    }
}
