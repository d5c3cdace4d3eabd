//! The two rulesets: the host's, around all slots, and the one inside each slot. Neither changes once loaded.

use std::io::Write;
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use mayfly_protocol::{GATEWAY_ADDRESS, GATEWAY_PORT, GUEST_ADDRESS};
use mayfly_types::config::Config;
use mayfly_types::{DATABASE_PORT, InstanceId, PRIVATE_RANGES};
use mayfly_util::lock;

use super::forwarding::Forwarding;
use super::pace::Pace;
use super::range::Range;
use crate::kernel::tap::TAP;

/// The port at which the gateway stands in for the host names that it takes over.
pub const HTTPS_PORT: u16 = 443;

/// The name, inside every slot, of its link to the host.
pub(crate) const UPLINK: &str = "uplink";
/// Where a probe is sent. The address is set aside for documentation, and the host's table lets nothing leave for it.
pub(crate) const PROBE_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 254);
/// Lowers the segment size that a new TCP connection offers to what its routes carry. A guest's link has an MTU of 1,500,
/// and the messages that would tell the other end of a smaller one are often filtered.
const CLAMP_SEGMENT_SIZE: &str = "tcp flags & (syn | rst) == syn tcp option maxseg size set rt mtu";

/// The sets `closed` and `opened`, which both rulesets have.
fn address_sets(config: &Config) -> String {
    let set = |name, ranges: &[ipnet::Ipv4Net]| {
        let ranges: Vec<_> = ranges.iter().map(|range| range.trunc().to_string()).collect();
        let elements =
            if ranges.is_empty() { String::new() } else { format!("elements = {{ {} }}", ranges.join(", ")) };
        format!("set {name} {{\n type ipv4_addr; flags interval; auto-merge\n {elements}\n }}\n")
    };
    set("closed", &PRIVATE_RANGES) + &set("opened", &config.allow_guest_egress)
}

/// Runs `nft` in the calling thread's namespace, and gives what it printed.
pub(crate) fn nft(script: &str) -> Result<String> {
    nft_with(&[], script)
}

fn nft_with(options: &[&str], script: &str) -> Result<String> {
    let mut child = Command::new("nft")
        .args(options)
        .args(["--file", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .context("cannot run `nft`: is nftables installed?")?;
    let written = child.stdin.take().context("nft has no input")?.write_all(script.as_bytes());
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "nft failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    written?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub(super) async fn host_nft(script: String) -> Result<String> {
    tokio::task::spawn_blocking(move || nft(&script)).await?
}

/// Lets the guest out under the slot's address, within its limits, and lets nothing in but replies.
/// Private ranges are closed here too, so that they stay closed if something flushes the host's rules.
pub(crate) fn slot_rules(config: &Config) -> String {
    let connections = config.vm_connections;
    let sets = address_sets(config);
    let rate = |link: &str| match config.vm_network_mbit * 125_000 {
        0 => String::new(),
        bytes => format!("iifname {link} limit rate over {bytes} bytes/second drop"),
    };
    let outbound_rate = rate(TAP);
    let inbound_rate = rate(UPLINK);
    let pace = Pace::of(config).rules();
    format!(
        "table ip slot {{
            {sets}
            chain admit {{
                type filter hook prerouting priority filter
                iifname {TAP} ip saddr != {GUEST_ADDRESS} drop
                ct state invalid drop
                iifname {TAP} ct state new ct count over {connections} drop
                {outbound_rate}
                {inbound_rate}
            }}
            chain input {{
                type filter hook input priority filter; policy drop
                iifname {TAP} ip daddr {GATEWAY_ADDRESS} meta l4proto {{ tcp, udp }} th dport 53 accept
                iifname {TAP} ip daddr {GATEWAY_ADDRESS} tcp dport {{ {GATEWAY_PORT}, {HTTPS_PORT}, {DATABASE_PORT} }} accept
                iifname {TAP} reject
            }}
            chain forward {{
                type filter hook forward priority filter; policy drop
                iifname {TAP} ip daddr @closed ip daddr != @opened reject with icmp admin-prohibited
                iifname {TAP} oifname {UPLINK} accept
                iifname {UPLINK} ct state established,related accept
            }}
            chain translate {{
                type nat hook postrouting priority srcnat
                oifname {UPLINK} masquerade
            }}
        }}
        {pace}"
    )
}

/// Gives the rule that drops what the host would forward between these links, or nothing if there are none.
fn rule_against_routing(links: &[String]) -> String {
    let can_be_quoted = |link: &&String| !link.contains(['"', '\\', '*']);
    let quoted: Vec<_> = links.iter().filter(can_be_quoted).map(|link| format!("\"{link}\"")).collect();
    if quoted.is_empty() {
        return String::new();
    }
    let links = quoted.join(", ");
    format!("meta nfproto ipv4 iifname {{ {links} }} oifname {{ {links} }} drop")
}

/// The host's table. It keeps guests from the host, from each other and from private ranges.
pub struct Firewall {
    table: String,
    rules: String,
    /// How the kernel listed the table just after it was loaded.
    loaded: Mutex<String>,
}

impl Firewall {
    pub(crate) fn new(
        instance: &InstanceId,
        link_prefix: &str,
        range: Range,
        forwarding: &Forwarding,
        config: &Config,
    ) -> Self {
        let table = format!("mayfly_{instance}");
        let range = range.0;
        let sets = address_sets(config);
        let slots = format!("\"{link_prefix}*\"");
        let unrouted = rule_against_routing(&forwarding.unrouted);
        let rules = format!(
            "table inet {table} {{
                {sets}
                chain from_slot {{
                    meta nfproto ipv6 drop
                    ip daddr {range} reject with icmp admin-prohibited
                    ip daddr @opened accept
                    ip daddr @closed reject with icmp admin-prohibited
                }}
                chain input {{
                    type filter hook input priority filter - 10
                    iifname {slots} jump from_slot
                    iifname {slots} reject with icmp admin-prohibited
                }}
                chain forward {{
                    type filter hook forward priority filter - 10
                    iifname {slots} {CLAMP_SEGMENT_SIZE}
                    oifname {slots} {CLAMP_SEGMENT_SIZE}
                    iifname {slots} jump from_slot
                    oifname {slots} ct state established,related accept
                    oifname {slots} drop
                    {unrouted}
                }}
                chain translate {{
                    type nat hook postrouting priority srcnat
                    iifname {slots} masquerade
                }}
                chain probe {{
                    type filter hook postrouting priority srcnat + 100
                    ip daddr {PROBE_ADDRESS} iifname {slots} counter drop
                }}
            }}\n"
        );
        Self { table, rules, loaded: Mutex::default() }
    }

    pub fn name(&self) -> &str {
        &self.table
    }

    /// Gives a script that removes the table, and does not fail if there is none.
    fn deletion(&self) -> String {
        format!("add table inet {0}\ndelete table inet {0}\n", self.table)
    }

    /// Loads the table, replacing an earlier one in the same transaction.
    pub async fn install(&self) -> Result<()> {
        host_nft(self.deletion() + &self.rules).await.context("cannot load the host's firewall table")?;
        let listing = self.listing().await?;
        *lock(&self.loaded) = listing;
        Forwarding::turn_on()
    }

    /// Lists the table, without what its counter has counted.
    async fn listing(&self) -> Result<String> {
        let script = format!("list table inet {}\n", self.table);
        tokio::task::spawn_blocking(move || nft_with(&["--stateless"], &script)).await?
    }

    /// Fails if the table is gone or has been changed.
    pub async fn verify(&self) -> Result<()> {
        let listing = self.listing().await?;
        ensure!(listing == *lock(&self.loaded), "its rules have been changed");
        Ok(())
    }

    pub(crate) async fn remove(&self) -> Result<()> {
        host_nft(self.deletion()).await.context("cannot remove the host's firewall table")?;
        Ok(())
    }

    /// Counts the packets for [`PROBE_ADDRESS`] that have come from a slot and passed every forward chain of the host.
    pub(crate) async fn probes_passed(&self) -> Result<u64> {
        let listing = host_nft(format!("list chain inet {} probe\n", self.table)).await?;
        let mut after_label = listing.split_whitespace().skip_while(|word| *word != "packets");
        Ok(after_label.nth(1).context("the firewall's table counts no probes")?.parse()?)
    }
}
