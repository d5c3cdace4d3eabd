//! Logs go to the journal under systemd, and otherwise to standard error. `MAYFLY_LOG` filters them.

use std::io::{IsTerminal, stderr};

use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt};

pub fn start() {
    // The netlink library warns of every attribute that a newer kernel has added.
    let filter = EnvFilter::try_from_env("MAYFLY_LOG")
        .unwrap_or_else(|_| "info,netlink_packet_route=error,rusqlite_migration=warn".into());
    let registry = tracing_subscriber::registry().with(filter);
    match std::env::var_os("JOURNAL_STREAM").map(|_| tracing_journald::layer()) {
        Some(Ok(journal)) => registry.with(journal.with_field_prefix(None)).init(),
        _ => {
            registry.with(fmt::layer().with_target(false).with_ansi(stderr().is_terminal()).with_writer(stderr)).init()
        }
    }
}
