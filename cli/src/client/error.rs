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
    /// The supervisor cannot be reached, or the connection broke. The request may have been carried out.
    #[error("{0}")]
    Disconnected(String),
    #[error(transparent)]
    Failed(#[from] anyhow::Error),
}

pub type CallResult<T> = Result<T, CallError>;

impl CallError {
    /// Reads a reply whose status is not a success.
    pub fn from_reply(status: reqwest::StatusCode, body: &[u8]) -> Self {
        if let Ok(refusal) = serde_json::from_slice(body) {
            return Self::Refused(refusal);
        }
        let message = format!("the server answered {status}: {:.200}", String::from_utf8_lossy(body));
        // A proxy answers so for a supervisor that is not there.
        let is_from_proxy = matches!(status.as_u16(), 502..=504);
        if is_from_proxy { Self::Disconnected(message) } else { anyhow::anyhow!(message).into() }
    }

    /// Tells whether this comes of a restart of the supervisor, or of a fault in the network.
    pub fn is_outage(&self) -> bool {
        match self {
            Self::Disconnected(_) => true,
            Self::Refused(refusal) => matches!(refusal.code, Code::NotReady | Code::NoAnswer),
            Self::WrongCertificate(_) => false,
            Self::Failed(cause) => Self::comes_of_outage(cause),
        }
    }

    /// Tells whether an outage is behind an error, whatever context that has been given.
    pub fn comes_of_outage(error: &anyhow::Error) -> bool {
        error.downcast_ref::<Self>().is_some_and(Self::is_outage)
    }

    /// Gives the API's code for this error, if it has one.
    pub fn code(&self) -> Option<Code> {
        match self {
            Self::Refused(refusal) => Some(refusal.code),
            Self::WrongCertificate(_) | Self::Disconnected(_) | Self::Failed(_) => None,
        }
    }
}

/// For a failure while a reply is being read.
impl From<reqwest::Error> for CallError {
    fn from(error: reqwest::Error) -> Self {
        Self::Disconnected(format!("the reply broke off: {}", anyhow::Error::from(error).root_cause()))
    }
}

/// For a failure of a local file or stream.
impl From<std::io::Error> for CallError {
    fn from(error: std::io::Error) -> Self {
        Self::Failed(error.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_is_still_one_when_it_has_been_given_context() {
        let explained = |error: CallError| CallError::Failed(anyhow::Error::from(error).context("cannot copy"));
        assert!(explained(CallError::Disconnected("cut".into())).is_outage());
        assert!(!explained(Error::invalid("no").into()).is_outage());
    }
}
