//! Reads the kernel's files of labelled numbers, such as /proc/meminfo and a cgroup's memory.events.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// One such file, as it was at one moment.
pub struct Figures {
    path: PathBuf,
    text: String,
}

impl Figures {
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref().to_owned();
        let text = fs::read_to_string(&path).with_context(|| format!("cannot read {path:?}"))?;
        Ok(Self { path, text })
    }

    /// Gives the number that follows `label` at the start of a line.
    pub fn get(&self, label: &str) -> Result<u64> {
        let number_in = |line: &str| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok();
        self.text.lines().find_map(number_in).with_context(|| format!("{:?} lacks {label:?}", self.path))
    }
}
