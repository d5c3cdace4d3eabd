//! What a sandbox may reach.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::base::error::{Error, Result};
use crate::base::limits;
use crate::base::wire::or_default;

const fn range(a: u8, b: u8, c: u8, d: u8, length: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), length)
}

/// Everything in IPv4 that is not the public internet. It includes the clouds' metadata addresses.
pub const PRIVATE_RANGES: [Ipv4Net; 11] = [
    range(0, 0, 0, 0, 8),
    range(10, 0, 0, 0, 8),
    range(100, 64, 0, 0, 10),
    range(127, 0, 0, 0, 8),
    range(168, 63, 129, 16, 32),
    range(169, 254, 0, 0, 16),
    range(172, 16, 0, 0, 12),
    range(192, 0, 0, 0, 24),
    range(192, 168, 0, 0, 16),
    range(198, 18, 0, 0, 15),
    range(224, 0, 0, 0, 3),
];

pub fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => !PRIVATE_RANGES.iter().any(|range| range.contains(&address)),
        // Global unicast, less 6to4 and Teredo, which can carry a private IPv4 address.
        IpAddr::V6(address) => !matches!(address.segments(), [..=0x1fff | 0x4000.. | 0x2002, ..] | [0x2001, 0, ..]),
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Egress {
    /// Every public address.
    Open,
    None,
    /// Only what `allow` lists.
    Allow,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NetworkPolicy {
    pub egress: Egress,
    /// IPv4 addresses, CIDRs, host names, and `*.example.com` for every name below one.
    #[serde(default, deserialize_with = "or_default")]
    pub allow: Vec<String>,
}

impl Default for NetworkPolicy {
    fn default() -> Self {
        Self { egress: Egress::Open, allow: Vec::new() }
    }
}

/// A checked policy. The default allows nothing.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct EgressRules {
    pub ranges: Vec<Ipv4Net>,
    every_name: bool,
    /// The allowed names, as [`name_pattern`] spells them.
    names: Vec<String>,
}

impl NetworkPolicy {
    /// Checks the policy, and parses its entries.
    pub fn rules(&self) -> Result<EgressRules> {
        limits::at_most("network.allow", self.allow.len(), limits::ALLOW_ENTRIES, "entries")?;
        if self.egress != Egress::Allow && !self.allow.is_empty() {
            return Err(Error::invalid("`network.allow` needs `network.egress` to be \"allow\""));
        }
        let mut rules = EgressRules::default();
        if self.egress == Egress::Open {
            rules.ranges.push(Ipv4Net::default());
            rules.every_name = true;
        }
        for entry in &self.allow {
            limits::filled("an entry of network.allow", entry, 255)?;
            let refuse = |why| Error::invalid(format!("{entry:?} in `network.allow` {why}"));
            match entry.parse::<IpNet>().or_else(|_| entry.parse::<IpAddr>().map(IpNet::from)) {
                Ok(IpNet::V4(range)) => rules.ranges.push(range.trunc()),
                Ok(IpNet::V6(_)) => return Err(refuse("is IPv6, which sandboxes do not have")),
                Err(_) => {
                    let pattern = name_pattern(entry).ok_or_else(|| refuse("is no CIDR or host name"))?;
                    rules.names.push(pattern);
                }
            }
        }
        Ok(rules)
    }
}

/// Spells a host name or a wildcard in lower case, with no final dot. A wildcard then starts with a dot.
pub(crate) fn name_pattern(entry: &str) -> Option<String> {
    let pattern = entry.strip_suffix('.').unwrap_or(entry).to_ascii_lowercase();
    let name = pattern.strip_prefix("*.").unwrap_or(&pattern);
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    // A name that ends in a number is a mistyped address.
    let numeric = name.rsplit('.').next()?.bytes().all(|byte| byte.is_ascii_digit());
    if numeric || !name.split('.').all(is_label) {
        return None;
    }
    Some(pattern.trim_start_matches('*').to_owned())
}

/// Whether the DNS name with these `labels` fits a pattern that [`name_pattern`] made.
fn name_matches(pattern: &str, labels: &[&[u8]]) -> bool {
    let wanted: Vec<&str> = pattern.trim_start_matches('.').split('.').collect();
    let is_wildcard = pattern.starts_with('.');
    let length_fits = if is_wildcard { labels.len() > wanted.len() } else { labels.len() == wanted.len() };
    let mut from_the_end = labels.iter().rev().zip(wanted.iter().rev());
    length_fits && from_the_end.all(|(label, wanted)| label.eq_ignore_ascii_case(wanted.as_bytes()))
}

impl EgressRules {
    /// Whether the DNS name with these labels may be resolved. A label may hold any bytes.
    pub fn allows_name(&self, labels: &[&[u8]]) -> bool {
        self.every_name || self.names.iter().any(|pattern| name_matches(pattern, labels))
    }

    /// Whether some addresses are open only because a listed name resolves to them.
    pub fn has_names(&self) -> bool {
        !self.names.is_empty()
    }

    pub fn allows_address(&self, address: Ipv4Addr) -> bool {
        self.ranges.iter().any(|range| range.contains(&address))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn rules(allow: &[&str]) -> Result<EgressRules> {
        NetworkPolicy { egress: Egress::Allow, allow: allow.iter().map(|entry| entry.to_string()).collect() }.rules()
    }

    fn allows(rules: &EgressRules, name: &str) -> bool {
        rules.allows_name(&name.split('.').map(str::as_bytes).collect::<Vec<_>>())
    }

    #[test]
    fn names_match_by_whole_labels() {
        let rules = rules(&["Example.com.", "*.pkg.test", "192.0.2.9/24"]).unwrap();
        for name in ["example.com", "EXAMPLE.com", "a.pkg.test", "a.b.pkg.test"] {
            assert!(allows(&rules, name), "{name}");
        }
        for name in ["a.example.com", "notexample.com", "example.com.evil.test", "pkg.test", "apkg.test"] {
            assert!(!allows(&rules, name), "{name}");
        }
        assert!(!rules.allows_name(&[b"a.pkg", b"test"]));
        assert_eq!(rules.ranges, ["192.0.2.0/24".parse().unwrap()]);
    }

    #[test]
    fn mistakes_are_named() {
        for entry in ["https://example.com", "example.com:443", "10.0.0.300", "10.0.0.0/33", "*", "a..b", "::1"] {
            assert!(rules(&[entry]).unwrap_err().error.contains(entry), "{entry}");
        }
    }

    proptest! {
        #[test]
        fn no_entry_allows_every_name(entry in "[*.a-c0-9/:]{0,8}") {
            if let Ok(rules) = rules(&[&entry]) {
                prop_assert!(!allows(&rules, "other.test"));
            }
        }
    }
}
