//! Named steps at which tests make the supervisor fail, stall or die. Release builds have none.
//!
//! `MAYFLY_FAILPOINTS` names a directory. Each step passed is added to its file `trace`, so tests can enumerate the
//! steps rather than list them. A file with a step's name holds what to do there: `fail`, `stall` (until the file
//! goes) or `crash`; each `pass ` before that lets the step through once.
//!
//! The orders are files so that a test can change them while the supervisor runs, and so that they outlive its death.

use std::io;

/// Marks a step that is about to change the host or the ledger.
#[cfg(not(debug_assertions))]
pub fn step(_: &str) -> impl Future<Output = io::Result<()>> + use<> {
    std::future::ready(Ok(()))
}

/// Marks a step that has just made its change. The change cannot fail any more, but the supervisor can still die.
#[cfg(not(debug_assertions))]
pub fn passed(_: &str) {}

#[cfg(debug_assertions)]
pub use armed::{passed, step};

#[cfg(debug_assertions)]
mod armed {
    use std::io::Write;
    use std::path::{Path, PathBuf};
    use std::time::Duration;
    use std::{env, fs};

    use rustix::process::{Signal, getpid, kill_process};

    use super::io;

    const STALL_POLL: Duration = Duration::from_millis(10);

    fn trace(directory: &Path, name: &str) -> io::Result<()> {
        let mut trace = fs::File::options().create(true).append(true).open(directory.join("trace"))?;
        trace.write_all(format!("{name}\n").as_bytes())
    }

    /// Traces a step, and carries out `pass` and `crash`. Gives the file that may hold any other order for it.
    fn visit(name: &str) -> Option<PathBuf> {
        let directory = PathBuf::from(env::var_os("MAYFLY_FAILPOINTS")?);
        trace(&directory, name).expect("the trace is writable");
        let order = directory.join(name);
        let action = fs::read_to_string(&order).unwrap_or_default();
        if let Some(later) = action.strip_prefix("pass ") {
            fs::write(&order, later).expect("the order is writable");
            return None;
        }
        if action == "crash" {
            fs::remove_file(&order).expect("the order is removable");
            kill_process(getpid(), Signal::KILL).expect("a process may kill itself");
        }
        Some(order)
    }

    /// Marks a step that is about to change the host or the ledger.
    pub fn step(name: &str) -> impl Future<Output = io::Result<()>> + use<> {
        let order = visit(name);
        async move {
            let Some(order) = order else { return Ok(()) };
            while let Ok(action) = fs::read(&order) {
                if action == b"fail" {
                    return Err(io::Error::other("injected fault"));
                }
                tokio::time::sleep(STALL_POLL).await;
            }
            Ok(())
        }
    }

    /// Marks a step that has just made its change. The change cannot fail any more, but the supervisor can still die.
    pub fn passed(name: &str) {
        visit(name);
    }
}
