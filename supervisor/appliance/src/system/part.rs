//! A file whose size and digest have been signed.

use std::io::{self, Read, Write};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

#[derive(Clone, Serialize, Deserialize)]
pub struct Part {
    pub bytes: u64,
    sha256: String,
}

#[derive(Debug, thiserror::Error)]
pub enum PartError {
    #[error("it is cut short")]
    CutShort,
    #[error("it is not what was signed")]
    Changed,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Part {
    /// Fails unless `source` holds exactly this part.
    pub fn copy(&self, source: impl Read, mut target: impl Write) -> Result<(), PartError> {
        let mut source = source.take(self.bytes + 1);
        let mut hash = Sha256::new();
        let mut buffer = vec![0; 1 << 20];
        while let length @ 1.. = source.read(&mut buffer)? {
            hash.update(&buffer[..length]);
            target.write_all(&buffer[..length])?;
        }
        if source.limit() > 1 {
            return Err(PartError::CutShort);
        }
        if hex::encode(hash.finalize()) != self.sha256 {
            return Err(PartError::Changed);
        }
        Ok(target.flush()?)
    }

    /// Fails unless `source` begins with this part.
    pub fn check_start_of(&self, source: impl Read) -> Result<(), PartError> {
        self.copy(source.take(self.bytes), io::sink())
    }

    #[cfg(test)]
    pub fn of(content: &[u8]) -> Self {
        Self { bytes: content.len() as u64, sha256: hex::encode(Sha256::digest(content)) }
    }
}
