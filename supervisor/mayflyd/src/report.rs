//! Tells systemd, and on an appliance the console and the boot check, how the supervisor is doing.

use anyhow::{Context, Result};
use mayfly_ledger::Ledger;
use mayfly_types::appliance::{SUPERVISOR_STATE, SupervisorState};
use mayfly_types::config::Config;
use sd_notify::NotifyState;

/// Does nothing unless systemd asked to be told.
pub fn to_systemd(state: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(state) {
        tracing::warn!("cannot report to systemd: {error}");
    }
}

pub fn to_appliance(config: &Config, state: SupervisorState) -> Result<()> {
    if !config.appliance {
        return Ok(());
    }
    crate::data_dir::write_durably(SUPERVISOR_STATE.as_ref(), &serde_json::to_string(&state)?).context("cannot report")
}

/// Feeds systemd's watchdog for as long as tasks run and the ledger's writer answers, even if that is with an error.
pub async fn feed_watchdog(ledger: Ledger) {
    let Some(limit) = sd_notify::watchdog_enabled() else { return };
    loop {
        if let Err(error) = ledger.write_even_if_full("watchdog", |_| Ok(())).await {
            tracing::error!("{error}");
        }
        to_systemd(&[NotifyState::Watchdog]);
        tokio::time::sleep(limit / 4).await;
    }
}
