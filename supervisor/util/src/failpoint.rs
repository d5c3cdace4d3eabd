//! Named steps at which tests make the supervisor fail, stall or die. Release builds have none.
//!
//! `MAYFLY_FAILPOINTS` names a directory. Each step passed is added to its file `trace`, so tests can enumerate the
//! steps rather than list them. A file with a step's name holds what to do there: `fail`, `stall` (until the file
//! goes) or `crash`; each `pass ` before that lets the step through once.
//! Files, because a test changes them while the supervisor runs, and they outlive its death.

use std::io;

/// Comes before something that changes the host or the ledger.
#[cfg(not(debug_assertions))]
pub fn step(_: &str) -> impl Future<Output = io::Result<()>> + use<> {
    std::future::ready(Ok(()))
}

/// Comes after it. The change cannot fail any more, but the supervisor can still die.
#[cfg(not(debug_assertions))]
pub fn passed(_: &str) {}

#[cfg(debug_assertions)]
pub use armed::{passed, step};

#[cfg(debug_assertions)]
mod armed {
    use std::io::Write;
    use std::path::PathBuf;
    use std::{env, fs};

    use super::*;

    fn visit(name: &str) -> Option<PathBuf> {
        let directory = PathBuf::from(env::var_os("MAYFLY_FAILPOINTS")?);
        let trace = fs::File::options().create(true).append(true).open(directory.join("trace"));
        trace.and_then(|mut trace| trace.write_all(format!("{name}\n").as_bytes())).expect("the trace is writable");
        let order = directory.join(name);
        let action = fs::read_to_string(&order).unwrap_or_default();
        if let Some(later) = action.strip_prefix("pass ") {
            fs::write(&order, later).expect("the order is writable");
            return None;
        } else if action == "crash" {
            fs::remove_file(&order).expect("the order is removable");
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
                .expect("a process may kill itself");
        }
        Some(order)
    }

    pub fn step(name: &str) -> impl Future<Output = io::Result<()>> + use<> {
        let order = visit(name);
        async move {
            while let Some(Ok(order)) = order.as_ref().map(fs::read) {
                match &order[..] {
                    b"fail" => return Err(io::Error::other("injected fault")),
                    _ => tokio::time::sleep(std::time::Duration::from_millis(10)).await,
                }
            }
            Ok(())
        }
    }

    pub fn passed(name: &str) {
        visit(name);
    }
}
