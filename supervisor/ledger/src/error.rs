//! How a read or a write of the ledger fails.

use mayfly_types::Code;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("the ledger cannot be written: its disk is full")]
    Full,
    #[error("the ledger failed: {0}")]
    Failed(String),
    /// A transaction chose not to go ahead.
    #[error(transparent)]
    Refused(#[from] mayfly_types::Error),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn failed(cause: impl std::fmt::Display) -> Self {
        Self::Failed(format!("{cause:#}"))
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(rusqlite::ErrorCode::DiskFull) => Self::Full,
            _ => Self::failed(error),
        }
    }
}

impl From<Error> for mayfly_types::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(refusal) => refusal,
            Error::Full => Code::HostFull.with(error),
            Error::Failed(_) => Self::internal(error),
        }
    }
}
