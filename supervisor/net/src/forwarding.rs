//! IPv4 forwarding, which guests need and which the kernel offers only for the whole host.
//!
//! If it was off, the firewall keeps it off between the links that the host had, so the host does not become a router.

use std::fs;

use anyhow::{Context, Result};
use mayfly_ledger::Ledger;
use serde::{Deserialize, Serialize};

const SWITCH: &str = "/proc/sys/net/ipv4/ip_forward";
const SETTING: &str = "forwarding";

#[derive(Default, Serialize, Deserialize)]
pub struct Forwarding {
    boot_id: String,
    /// The host's links when this supervisor turned forwarding on. Empty if it did not.
    pub unrouted: Vec<String>,
}

fn is_on() -> Result<bool> {
    Ok(fs::read_to_string(SWITCH).context("cannot tell whether IPv4 forwarding is on")?.trim() != "0")
}

impl Forwarding {
    /// Records the present state if it is off, and otherwise recalls what an earlier start found.
    pub async fn note(ledger: &Ledger, links: Vec<String>) -> Result<Self> {
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        if is_on()? {
            let earlier = ledger.setting(SETTING).await?.map(|text| serde_json::from_str::<Self>(&text)).transpose()?;
            return Ok(earlier.filter(|earlier| earlier.boot_id == boot_id).unwrap_or_default());
        }
        let noted = Self { boot_id, unrouted: links };
        ledger.set(SETTING, serde_json::to_string(&noted)?).await?;
        Ok(noted)
    }

    pub fn turn_on() -> Result<()> {
        if !is_on()? {
            tracing::info!("turning on IPv4 forwarding, which guests need to reach anything");
            fs::write(SWITCH, "1").context("cannot turn on IPv4 forwarding")?;
        }
        Ok(())
    }

    /// Turns it off again, unless a link has appeared since whose owner may rely on it.
    pub async fn restore(&self, ledger: &Ledger, links: &[String]) -> Result<()> {
        if links.iter().all(|link| self.unrouted.contains(link)) {
            fs::write(SWITCH, "0").context("cannot turn IPv4 forwarding off again")?;
            ledger.set(SETTING, serde_json::to_string(&Self::default())?).await?;
        }
        Ok(())
    }
}
