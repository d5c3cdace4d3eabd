//! Stops and starts all of a guest's programs.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::boot::{CGROUPS, OWN_PROC};

/// The cgroups that have been frozen.
#[derive(Default)]
pub struct Stopped(Vec<PathBuf>);

/// A cgroup may be removed at any moment.
fn set_frozen(cgroup: &std::path::Path, is_frozen: bool) -> Result<()> {
    match fs::write(cgroup.join("cgroup.freeze"), if is_frozen { "1" } else { "0" }) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        written => written.with_context(|| format!("cannot freeze or thaw {cgroup:?}")),
    }
}

impl Stopped {
    /// Freezes each cgroup at the top but guest-init's own. A container engine may have made some beside the commands'.
    pub fn stop_all(&mut self) -> Result<()> {
        let own = fs::read_to_string(format!("{OWN_PROC}/self/cgroup")).context("cannot read guest-init's cgroup")?;
        // The line reads `0::/TOP/...`.
        let own = own.trim_end().split('/').nth(1).unwrap_or_default();
        for entry in fs::read_dir(CGROUPS)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() && entry.file_name() != own && !self.0.contains(&entry.path()) {
                set_frozen(&entry.path(), true)?;
                self.0.push(entry.path());
            }
        }
        Ok(())
    }

    /// Thaws every cgroup, even if one cannot be thawed.
    pub fn start_all(&mut self) -> Result<()> {
        let outcomes: Vec<_> = self.0.drain(..).map(|cgroup| set_frozen(&cgroup, false)).collect();
        outcomes.into_iter().collect()
    }
}
