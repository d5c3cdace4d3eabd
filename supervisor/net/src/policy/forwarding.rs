//! IPv4 forwarding, which guests need and which the kernel offers only for the whole host.
//!
//! If it was off, the firewall keeps it off between the links that the host had, so the host does not become a router.

use std::fs;

use anyhow::{Context, Result};
use mayfly_ledger::Ledger;
use serde::{Deserialize, Serialize};

const SWITCH: &str = "/proc/sys/net/ipv4/ip_forward";
const SETTING: &str = "forwarding";

/// What the supervisor found when it turned forwarding on. It is stored as JSON in the ledger's settings.
#[derive(Default, Serialize, Deserialize)]
pub struct Forwarding {
    /// The record holds only during this boot.
    boot_id: String,
    /// The host's links when this supervisor turned forwarding on. Empty if it did not.
    pub unrouted: Vec<String>,
}

pub fn is_on() -> Result<bool> {
    let value = fs::read_to_string(SWITCH).context("cannot tell whether IPv4 forwarding is on")?;
    Ok(value.trim() != "0")
}

impl Forwarding {
    /// Records the host's links if forwarding is off, and otherwise recalls what an earlier start found.
    pub async fn record(ledger: &Ledger, links: Vec<String>) -> Result<Self> {
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        if is_on()? {
            let Some(stored) = ledger.setting(SETTING).await? else { return Ok(Self::default()) };
            let earlier: Self = serde_json::from_str(&stored)?;
            return Ok(if earlier.boot_id == boot_id { earlier } else { Self::default() });
        }
        let found = Self { boot_id, unrouted: links };
        ledger.set(SETTING, serde_json::to_string(&found)?).await?;
        Ok(found)
    }

    pub fn turn_on() -> Result<()> {
        if !is_on()? {
            tracing::info!("turning on IPv4 forwarding, which guests need to reach anything");
            fs::write(SWITCH, "1").context("cannot turn on IPv4 forwarding")?;
        }
        Ok(())
    }

    /// Turns forwarding off again, unless a link has appeared since whose owner may rely on it.
    pub async fn restore(&self, ledger: &Ledger, links: &[String]) -> Result<()> {
        if links.iter().all(|link| self.unrouted.contains(link)) {
            fs::write(SWITCH, "0").context("cannot turn IPv4 forwarding off again")?;
            ledger.set(SETTING, serde_json::to_string(&Self::default())?).await?;
        }
        Ok(())
    }
}
