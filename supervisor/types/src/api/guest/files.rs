//! Files in a sandbox.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::base::error::{Error, Result};
use crate::base::limits;
use crate::base::units::ByteCount;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct FileInfo {
    pub name: String,
    /// A link is described by its target.
    pub is_dir: bool,
    pub is_symlink: bool,
    pub size: ByteCount,
    /// In octal, such as `0644`.
    pub mode: String,
    /// Seconds since 1970.
    pub mtime: i64,
    /// The same time, to the nanosecond. Null if its year has more than four digits.
    pub modified_at: Option<Timestamp>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Directory {
    pub path: String,
    pub entries: Vec<FileInfo>,
}

#[derive(Debug, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct FilePath {
    /// An absolute path.
    pub path: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct WriteFile {
    /// An absolute path. Missing directories are made.
    pub path: String,
    /// In octal. By default an existing file keeps its mode, and a new one has `0644`.
    pub mode: Option<String>,
    /// Writes as this user. By default an existing file keeps its owner, and a new one is root's.
    pub user: Option<String>,
    /// The time that the file is given as that of its last change. Now by default.
    pub modified_at: Option<Timestamp>,
}

impl WriteFile {
    /// Checks the request and gives its mode.
    pub fn checked_mode(&self) -> Result<Option<u32>> {
        limits::path(&self.path)?;
        if self.path.ends_with('/') {
            return Err(Error::invalid(format!("`path` must name a file, and {:?} ends in a slash", self.path)));
        }
        limits::filled_if_given("user", self.user.as_deref(), limits::NAME_BYTES)?;
        let Some(text) = &self.mode else { return Ok(None) };
        match u32::from_str_radix(text, 8) {
            Ok(mode) if mode <= 0o7777 => Ok(Some(mode)),
            _ => Err(Error::invalid("`mode` must be octal, from 0 to 7777")),
        }
    }
}
