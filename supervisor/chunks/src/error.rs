//! How the store fails. Each error names the file.

use std::io;
use std::path::{Path, PathBuf};

use mayfly_types::Code;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{} is corrupt: {why}", path.display())]
    Corrupt { path: PathBuf, why: String },
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn io_kind(&self) -> Option<io::ErrorKind> {
        match self {
            Self::Io { cause, .. } => Some(cause.kind()),
            Self::Corrupt { .. } => None,
        }
    }
}

/// A full disk is `host_full`. Any other failure of the store is `internal`.
impl From<Error> for mayfly_types::Error {
    fn from(error: Error) -> Self {
        match error.io_kind() {
            Some(io::ErrorKind::StorageFull) => Code::HostFull.with(error),
            _ => Self::internal(error),
        }
    }
}

/// Gives a function for `map_err` that says what could not be done to which file.
pub(crate) fn cannot<'a>(action: &'static str, path: &'a Path) -> impl Fn(io::Error) -> Error + Copy + 'a {
    move |cause| Error::Io { action, path: path.into(), cause }
}

pub(crate) fn corrupt(path: &Path, why: impl ToString) -> Error {
    Error::Corrupt { path: path.into(), why: why.to_string() }
}
