//! How an order from the supervisor fails.

use mayfly_types::Error;

#[derive(Debug, thiserror::Error)]
pub enum OrderError {
    /// The order cannot be carried out as it was given. The caller is told the code.
    #[error(transparent)]
    Refused(#[from] Error),
    /// The host failed.
    #[error(transparent)]
    Failed(#[from] anyhow::Error),
}

impl From<std::io::Error> for OrderError {
    fn from(error: std::io::Error) -> Self {
        Self::Failed(error.into())
    }
}

impl From<OrderError> for Error {
    fn from(error: OrderError) -> Self {
        match error {
            OrderError::Refused(refusal) => refusal,
            OrderError::Failed(cause) => Self::internal(cause),
        }
    }
}

/// Refuses an order as `invalid_request`.
pub fn invalid<T>(why: impl std::fmt::Display) -> Result<T, OrderError> {
    Err(Error::invalid(why).into())
}
