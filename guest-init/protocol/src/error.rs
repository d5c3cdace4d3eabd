//! The error of a call, on either side.

use crate::message::Fault;

/// Why a call did not complete.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Refused(#[from] Fault),
    #[error("the control channel broke: {0}")]
    Transport(#[from] h2::Error),
    #[error("the call was closed before it was complete")]
    Closed,
    #[error("malformed message on the control channel: {0}")]
    Malformed(String),
}

impl Error {
    /// The error for a well-formed frame that does not belong where it came.
    pub fn unexpected() -> Self {
        Self::Malformed("a frame that does not fit the request".into())
    }
}
