//! The host's other firewalls. Each table has its own say, so Mayfly's cannot overrule one that drops a guest's packet.

use std::fmt;
use std::io::ErrorKind;

use anyhow::{Context, Result};

use super::firewall::host_nft;

/// The file that lists the tables of the legacy iptables, which nftables does not show.
const LEGACY_TABLES: &str = "/proc/thread-self/net/ip_tables_names";

/// A firewall that may drop forwarded packets.
#[derive(Debug, Clone, PartialEq)]
pub enum Obstacle {
    Firewalld,
    /// The rules that `iptables` keeps in nftables, such as Docker's and ufw's.
    Iptables,
    LegacyIptables,
    /// `table` has the family too, as in `inet filter`.
    Nftables {
        table: String,
        chain: String,
    },
}

impl Obstacle {
    /// Gives the shell command that lets guests' packets and their replies through.
    pub fn remedy(&self) -> String {
        let iptables =
            |program| format!("{program} -I FORWARD -i mf+ -j ACCEPT && {program} -I FORWARD -o mf+ -j ACCEPT");
        match self {
            Self::Firewalld => {
                "firewall-cmd --permanent --zone=trusted --add-interface=mf+ && firewall-cmd --reload".into()
            }
            Self::Iptables => iptables("iptables-nft"),
            Self::LegacyIptables => iptables("iptables-legacy"),
            Self::Nftables { table, chain } => {
                let accept = |side| format!(r#"insert rule {table} {chain} {side} "mf*" accept"#);
                format!("nft '{}; {}'", accept("iifname"), accept("oifname"))
            }
        }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Firewalld => write!(formatter, "firewalld"),
            Self::Iptables => write!(formatter, "the FORWARD chain of iptables"),
            Self::LegacyIptables => write!(formatter, "the FORWARD chain of iptables-legacy"),
            Self::Nftables { table, chain } => write!(formatter, "the chain `{chain}` of the nftables table `{table}`"),
        }
    }
}

/// Lists the firewalls that may be what drops guests' packets.
pub(crate) async fn find() -> Result<Vec<Obstacle>> {
    let mut found = in_ruleset(&host_nft("list ruleset\n".into()).await?);
    let legacy_tables = match std::fs::read_to_string(LEGACY_TABLES) {
        Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
        read => read.context("cannot list the tables of iptables-legacy")?,
    };
    if legacy_tables.lines().any(|table| table == "filter") {
        found.push(Obstacle::LegacyIptables);
    }
    Ok(found)
}

/// Finds the chains that see forwarded IPv4 packets, in the tables that refuse anything at all.
fn in_ruleset(ruleset: &str) -> Vec<Obstacle> {
    let mut found = Vec::new();
    for block in format!("\n{ruleset}").split("\ntable ").skip(1) {
        let Some((table, body)) = block.split_once(" {") else { continue };
        let sees_ipv4 = table.starts_with("ip ") || table.starts_with("inet ");
        if !sees_ipv4 || table.starts_with("inet mayfly_") || !refuses(body) {
            continue;
        }
        for block in body.split("\n\tchain ").skip(1) {
            let Some((chain, rules)) = block.split_once(" {") else { continue };
            let is_mended = rules.lines().any(|rule| rule.contains(r#"iifname "mf*""#) && rule.ends_with("accept"));
            let obstacle = obstacle_at(table, chain);
            if rules.contains("hook forward") && !is_mended && !found.contains(&obstacle) {
                found.push(obstacle);
            }
        }
    }
    found
}

fn refuses(rules: &str) -> bool {
    let mut words = rules.split(|character: char| !character.is_ascii_alphabetic());
    words.any(|word| word.eq_ignore_ascii_case("drop") || word.eq_ignore_ascii_case("reject"))
}

fn obstacle_at(table: &str, chain: &str) -> Obstacle {
    match (table, chain) {
        ("inet firewalld", _) => Obstacle::Firewalld,
        ("ip filter", "FORWARD") => Obstacle::Iptables,
        _ => Obstacle::Nftables { table: table.into(), chain: chain.into() },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(name: &str, chain: &str, hook: &str, rule: &str) -> String {
        let kind = format!("type filter hook {hook} priority filter; policy accept;");
        format!("table {name} {{\n\tchain {chain} {{\n\t\t{kind}\n\t\t{rule}\n\t}}\n}}\n")
    }

    #[test]
    fn only_other_tables_that_can_refuse_a_forwarded_packet_are_named() {
        let ruleset = [
            table("inet firewalld", "filter_FORWARD", "forward", "reject with icmpx admin-prohibited"),
            table("inet mayfly_0badcafe", "forward", "forward", "drop"),
            table("ip6 filter", "FORWARD", "forward", "drop"),
            table("ip filter", "FORWARD", "forward", r#"xt target "REJECT""#),
            table("inet counting", "forward", "forward", "counter"),
            table("inet ssh", "input", "input", "drop"),
            table("inet mended", "forward", "forward", "iifname \"mf*\" accept\n\t\tdrop"),
            table("inet site", "through", "forward", "drop"),
        ];
        let site = Obstacle::Nftables { table: "inet site".into(), chain: "through".into() };
        assert_eq!(in_ruleset(&ruleset.concat()), [Obstacle::Firewalld, Obstacle::Iptables, site]);
    }
}
