//! Finds a supervisor's cgroups on this machine.

use std::path::{Path, PathBuf};

use crate::support::files::walk;

/// The cgroups with this instance id in their path, children first.
pub fn of_instance(instance: &str) -> Vec<PathBuf> {
    let mut found = walk(Path::new("/sys/fs/cgroup"));
    found.retain(|path| path.to_string_lossy().contains(instance) && path.is_dir());
    found
}
