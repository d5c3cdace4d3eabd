//! How a call to the API fails.

use mayfly_types::{Code, Error};

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    /// The supervisor refused the request, or would have.
    #[error(transparent)]
    Refused(#[from] Error),
    /// The server's certificate is not the one that was pinned.
    #[error("{0}")]
    WrongCertificate(String),
    #[error(transparent)]
    Failed(#[from] anyhow::Error),
}

pub type CallResult<T> = Result<T, CallError>;

impl CallError {
    /// Reads a reply whose status is not a success.
    pub fn from_reply(status: reqwest::StatusCode, body: &[u8]) -> Self {
        match serde_json::from_slice(body) {
            Ok(refusal) => Self::Refused(refusal),
            Err(_) => anyhow::anyhow!("the server answered {status}: {:.200}", String::from_utf8_lossy(body)).into(),
        }
    }

    /// Gives the API's code for this error, if it has one.
    pub fn code(&self) -> Option<Code> {
        match self {
            Self::Refused(refusal) => Some(refusal.code),
            Self::WrongCertificate(_) | Self::Failed(_) => None,
        }
    }
}

impl From<reqwest::Error> for CallError {
    fn from(error: reqwest::Error) -> Self {
        Self::Failed(error.into())
    }
}
