//! Stops the supervisor that holds a data directory, on a host where no service manager knows of it.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_vmm::pidfd::Process;

/// How long a supervisor may take to stop. It may have sandboxes to hibernate.
const TIMEOUT: Duration = Duration::from_secs(20 * 60);

/// A process that cannot be read has gone. If that is wrong, the directory's lock still refuses the caller.
fn serves_from(process: &Path, data: &Path) -> bool {
    let is_the_lock = |descriptor: fs::DirEntry| {
        let details = process.join("fdinfo").join(descriptor.file_name());
        fs::read_link(descriptor.path()).is_ok_and(|target| target == data)
            && fs::read_to_string(details).is_ok_and(|details| details.contains("FLOCK"))
    };
    fs::read(process.join("cmdline")).is_ok_and(|line| line.split(|byte| *byte == 0).nth(1) == Some(b"serve"))
        && fs::read_dir(process.join("fd")).is_ok_and(|descriptors| descriptors.flatten().any(is_the_lock))
}

/// Returns once it has exited, or at once if there is none.
pub async fn stop(data: &Path) -> Result<()> {
    let data = fs::canonicalize(data)?;
    for entry in fs::read_dir("/proc")? {
        let entry = entry?;
        let pid = entry.file_name().to_str().and_then(|name| name.parse().ok());
        let Some(pid) = pid.filter(|_| serves_from(&entry.path(), &data)) else { continue };
        let Some(process) = Process::open(pid)? else { continue };
        // Its pid may have gone to another process before that was opened.
        if !serves_from(&entry.path(), &data) {
            continue;
        }
        tracing::info!("stopping the supervisor, process {pid}");
        let exit = tokio::time::timeout(TIMEOUT, process.terminate()).await;
        exit.with_context(|| format!("process {pid} has not exited after {TIMEOUT:?}"))??;
    }
    Ok(())
}
