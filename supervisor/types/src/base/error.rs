//! The one error that callers see.

use std::fmt::Display;
use std::io;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What happened and what to do, with a stable code.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{error}")]
pub struct Error {
    pub error: String,
    pub code: Code,
    /// Sets apart some errors that share a code. It is never sent or stored.
    #[serde(skip)]
    pub circumstance: Option<Circumstance>,
}

/// What one part of the supervisor must know of an error beyond its [`Code`], which released clients rely on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Circumstance {
    /// The sandbox was hibernated while the call was under way.
    HibernatedDuringCall,
    /// The call never began, because the sandbox was not running.
    NotRunning,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidRequest,
    UnknownTemplate,
    ImpossibleSize,
    Unsupported,
    CommandNotFound,
    Unauthorized,
    Forbidden,
    /// The credits do not cover a run's budget.
    InsufficientCredits,
    NotFound,
    MethodNotAllowed,
    RequestTimeout,
    Conflict,
    /// The sandbox ended while the call was under way.
    SandboxEnded,
    /// Saved memory does not fit this host. A cold boot from its disk is still possible.
    CannotResume,
    /// An update would leave hibernated sandboxes unable to resume.
    WouldStrand,
    /// The bucket cannot be reached, or does not hold what it should.
    BucketFailed,
    /// A git server cannot be reached, or refuses.
    RepositoryFailed,
    /// A connection's server, or a web site, cannot be reached or gives no usable answer.
    ConnectionFailed,
    GuestDiskFull,
    GuestExhausted,
    TooLarge,
    IdempotencyMismatch,
    TooManyCalls,
    QuotaExceeded,
    CreateFailed,
    /// Something survived a destroy.
    Draining,
    GuestUnresponsive,
    /// No server in the sandbox answers on the port.
    PortClosed,
    HostFull,
    HostDraining,
    NotReady,
    Timeout,
    /// In a fleet, a host has not answered its control plane. The request may have been carried out.
    NoAnswer,
    /// A failure of the supervisor. A client also reads any code of a later version as this.
    #[serde(other)]
    Internal,
}

impl Code {
    pub fn status(self) -> u16 {
        match self {
            Self::InvalidRequest | Self::ImpossibleSize | Self::Unsupported | Self::CommandNotFound => 400,
            Self::Unauthorized => 401,
            Self::InsufficientCredits => 402,
            Self::Forbidden => 403,
            Self::NotFound | Self::UnknownTemplate => 404,
            Self::MethodNotAllowed => 405,
            Self::RequestTimeout => 408,
            Self::Conflict | Self::GuestDiskFull | Self::GuestExhausted => 409,
            Self::CannotResume | Self::WouldStrand => 409,
            Self::SandboxEnded => 410,
            Self::TooLarge => 413,
            Self::IdempotencyMismatch => 422,
            Self::TooManyCalls | Self::QuotaExceeded => 429,
            Self::CreateFailed | Self::Internal => 500,
            Self::Draining | Self::GuestUnresponsive | Self::BucketFailed | Self::PortClosed => 502,
            Self::RepositoryFailed | Self::ConnectionFailed => 424,
            Self::HostFull | Self::HostDraining | Self::NotReady => 503,
            Self::Timeout | Self::NoAnswer => 504,
        }
    }

    /// Clients repeat a request that is answered with `Retry-After`, so these codes mean that nothing was started.
    pub fn invites_retry(self) -> bool {
        matches!(self.status(), 429 | 503)
    }

    pub fn with(self, message: impl Display) -> Error {
        Error { error: format!("{message:#}"), code: self, circumstance: None }
    }
}

impl Error {
    pub fn invalid(message: impl Display) -> Self {
        Code::InvalidRequest.with(message)
    }

    pub fn because(self, circumstance: Circumstance) -> Self {
        Self { circumstance: Some(circumstance), ..self }
    }

    pub fn internal(cause: impl Display) -> Self {
        Code::Internal.with(cause)
    }
}

/// A full disk is `host_full`. An [`Error`] that was passed through a reader or writer keeps its code.
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.downcast::<Self>() {
            Ok(carried) => carried,
            Err(error) => anyhow::Error::new(error).into(),
        }
    }
}

/// For a failure of the host, which has no code of its own: `host_full` if a full disk caused it, or else `internal`.
///
/// A function that can refuse a caller returns [`Error`] itself, because a code that is put into `anyhow` is lost.
impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        let mut system_errors = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
        let disk_is_full = system_errors.any(|cause| cause.kind() == io::ErrorKind::StorageFull);
        if disk_is_full { Code::HostFull.with(error) } else { Self::internal(error) }
    }
}

/// Says what was being done when an error came, and keeps the error's code.
pub trait Describe<T> {
    /// The message becomes `{what}: {cause}`.
    fn describe(self, what: impl Display) -> Result<T>;

    /// Like [`Describe::describe`], but builds the description only if there is an error.
    fn describe_with<D: Display>(self, what: impl FnOnce() -> D) -> Result<T>;
}

impl<T, E: Into<Error>> Describe<T> for Result<T, E> {
    fn describe(self, what: impl Display) -> Result<T> {
        self.describe_with(|| what)
    }

    fn describe_with<D: Display>(self, what: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|error| {
            let cause: Error = error.into();
            Error { error: format!("{}: {cause}", what()), ..cause }
        })
    }
}
