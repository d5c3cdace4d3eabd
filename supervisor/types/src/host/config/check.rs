//! Checks the settings, and parses those that are given as text.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use crate::api::network::policy::name_pattern;
use crate::api::storage::database::DatabaseAddress;
use crate::base::error::{Error, Result};
use crate::base::limits;
use crate::host::config::choices::{AcceleratorChoice, Pooling, VmmChoice};
use crate::host::config::settings::Config;

const PRICES: RangeInclusive<u64> = 0..=1_000_000_000_000;

/// One entry of `pool_minimum`.
#[derive(Debug, Clone, PartialEq)]
pub struct PoolMinimum {
    /// Without an organization, the template is a built-in one.
    pub org: Option<String>,
    pub template: String,
    pub count: u16,
}

impl Config {
    /// Lists each setting that is a bounded whole number, as its key, its value and its bounds.
    pub fn bounded(&self) -> Vec<(&'static str, u64, RangeInclusive<u64>)> {
        vec![
            ("kvm_probe_seconds", self.kvm_probe_seconds, 1..=600),
            ("builds_at_once", self.builds_at_once, 1..=64),
            ("max_bakes", self.max_bakes, 1..=10_000),
            ("pool_size", self.pool_size, 1..=256),
            ("pool_total", self.pool_total, 1..=1024),
            ("pool_seconds", self.pool_seconds, 1..=86_400),
            ("reclaim_idle_seconds", self.reclaim_idle_seconds, limits::SECONDS),
            ("image_cache_mb", self.image_cache_mb.0, 0..=1 << 30),
            ("max_import_mb", self.max_import_mb.0, 1..=1 << 24),
            ("expiry_warning_seconds", self.expiry_warning_seconds, limits::SECONDS),
            ("tier_after_seconds", self.tier_after_seconds, limits::SECONDS),
            ("uid_base", self.uid_base.map_or(1000, u64::from), 1000..=0x7fff_0000),
            ("spare_slots", self.spare_slots, 0..=1024),
            ("vm_network_mbit", self.vm_network_mbit, 0..=100_000),
            ("vm_connections", self.vm_connections, 1..=1_000_000),
            ("vm_disk_mb_per_second", self.vm_disk_mb_per_second, 0..=1_000_000),
            ("vm_disk_iops", self.vm_disk_iops, 0..=100_000_000),
            ("meter_seconds", self.meter_seconds, 1..=300),
            ("lease_seconds", self.lease_seconds, 3..=600),
            ("reconcile_seconds", self.reconcile_seconds, 1..=86_400),
            ("price_cpu_hour", self.price_cpu_hour.0, PRICES),
            ("price_memory_gib_hour", self.price_memory_gib_hour.0, PRICES),
            ("price_storage_gib_month", self.price_storage_gib_month.0, PRICES),
            ("price_egress_gib", self.price_egress_gib.0, PRICES),
            ("price_ingress_gib", self.price_ingress_gib.0, PRICES),
            ("price_connection_call", self.price_connection_call.0, PRICES),
            ("price_web_request", self.price_web_request.0, PRICES),
            ("zero_retention_surcharge_percent", self.zero_retention_surcharge_percent, 0..=1000),
            ("zero_retention_events_seconds", self.zero_retention_events_seconds, 1..=1800),
            ("zero_retention_output_seconds", self.zero_retention_output_seconds, 1..=3540),
        ]
    }

    pub fn validate(&self) -> Result<()> {
        for (key, value, range) in self.bounded() {
            limits::within(key, value, range)?;
        }
        self.check_fractions()?;
        if let Some(range) = self.slot_range
            && !(16..=29).contains(&range.prefix_len())
        {
            return Err(Error::invalid(format!("`slot_range` is {range}; it must be from a /16 to a /29")));
        }
        self.check_combinations()?;
        self.check_domains()?;
        self.check_fleet()?;
        self.admin_key_hash()?;
        self.bucket()?;
        self.dns_servers()?;
        self.registries()?;
        self.check_nix()?;
        self.pool_minimums()?;
        if !self.public_url.as_deref().is_none_or(is_origin) {
            return Err(Error::invalid("`public_url` must be https://HOST[:PORT], with no path"));
        }
        self.aliases()?;
        self.database_address()?;
        Ok(())
    }

    /// Gives the address in the URLs of databases, if it has been set.
    pub fn database_address(&self) -> Result<Option<DatabaseAddress>> {
        let Some(text) = &self.database_address else { return Ok(None) };
        let address = DatabaseAddress::parse(text);
        address
            .map(Some)
            .ok_or_else(|| Error::invalid(format!("`database_address` is {text:?}, and must be HOST:PORT")))
    }

    /// Gives the labels of `host_label`.
    pub fn host_labels(&self) -> Result<BTreeMap<String, String>> {
        let mut labels = BTreeMap::new();
        for label in &self.host_label {
            let Some((name, value)) = label.split_once('=') else {
                return Err(Error::invalid(format!("`host_label` takes KEY=VALUE, not {label:?}")));
            };
            labels.insert(name.to_owned(), value.to_owned());
        }
        limits::host_labels("host_label", &labels)?;
        Ok(labels)
    }

    fn check_fleet(&self) -> Result<()> {
        for (key, address) in [("join_address", &self.join_address), ("fleet_address", &self.fleet_address)] {
            if let Some(address) = address.as_ref().filter(|address| !is_host_and_port(address)) {
                return Err(Error::invalid(format!("`{key}` is {address:?}; it must be like HOST:PORT")));
            }
        }
        if let Some(name) = &self.host_name {
            limits::filled("host_name", name, limits::NAME_BYTES)?;
            if !is_made_of(name, ".-") {
                return Err(Error::invalid("`host_name` may have only letters, digits, dots and hyphens"));
            }
        }
        self.host_labels()?;
        Ok(())
    }

    fn check_fractions(&self) -> Result<()> {
        for (key, factor) in [
            ("memory_overcommit", self.memory_overcommit),
            ("disk_overcommit", self.disk_overcommit),
            ("keep_receipts_days", self.keep_receipts_days),
            ("keep_events_days", self.keep_events_days),
            ("keep_usage_days", self.keep_usage_days),
            ("keep_runs_days", self.keep_runs_days),
        ] {
            if !(factor > 0.0 && factor <= 10_000.0) {
                return Err(Error::invalid(format!("`{key}` is {factor}; it must be above 0 and at most 10000")));
            }
        }
        Ok(())
    }

    fn check_combinations(&self) -> Result<()> {
        if self.vmm == VmmChoice::Firecracker && self.accelerator == AcceleratorChoice::Tcg {
            return Err(Error::invalid("`vmm` is `firecracker`, which needs KVM, but `accelerator` is `tcg`"));
        }
        if self.tls_cert.is_some() != self.tls_key.is_some() {
            return Err(Error::invalid("`tls_cert` and `tls_key` go together"));
        }
        Ok(())
    }

    fn check_domains(&self) -> Result<()> {
        let is_domain = |domain: &&String| name_pattern(domain).is_some_and(|name| !name.starts_with('.'));
        if let Some(domain) = self.dns_search.iter().find(|domain| !is_domain(domain)) {
            return Err(Error::invalid(format!("`dns_search` takes domains, not {domain:?}")));
        }
        if let Some(domain) = self.preview_suffix.iter().find(|domain| !is_domain(domain)) {
            return Err(Error::invalid(format!("`preview_suffix` takes a domain, not {domain:?}")));
        }
        Ok(())
    }

    /// Returns each registry that is not reached in the usual way, with its mirrors.
    pub fn registries(&self) -> Result<BTreeMap<&str, Vec<&str>>> {
        let mut registries = BTreeMap::<_, Vec<_>>::new();
        for registry in &self.insecure_registry {
            if !is_registry(registry) {
                return Err(Error::invalid(format!("`insecure_registry` takes HOST[:PORT], not {registry:?}")));
            }
            registries.entry(registry.as_str()).or_default();
        }
        for pair in &self.registry_mirror {
            match pair.split_once('=') {
                Some((registry, mirror)) if is_registry(registry) && is_registry(mirror) => {
                    registries.entry(registry).or_default().push(mirror);
                }
                _ => {
                    let why = format!("`registry_mirror` takes REGISTRY=MIRROR, with no https://, not {pair:?}");
                    return Err(Error::invalid(why));
                }
            }
        }
        Ok(registries)
    }

    /// Parses `pool_minimum`.
    pub fn pool_minimums(&self) -> Result<Vec<PoolMinimum>> {
        let mut minimums = Vec::new();
        for entry in &self.pool_minimum {
            let malformed = || Error::invalid(format!("`pool_minimum` takes [ORG/]TEMPLATE=COUNT, not {entry:?}"));
            let (name, count) = entry.split_once('=').ok_or_else(malformed)?;
            let count = count.parse().map_err(|_| malformed())?;
            let org = name.split_once('/').map(|(org, _)| org.into());
            let template = name.rsplit('/').next().filter(|template| !template.is_empty()).ok_or_else(malformed)?;
            minimums.push(PoolMinimum { org, template: template.into(), count });
        }
        let total: u64 = minimums.iter().map(|minimum| u64::from(minimum.count)).sum();
        if total > self.pool_total {
            return Err(Error::invalid(format!("`pool_minimum` adds up to {total}, which is more than `pool_total`")));
        }
        if total > 0 && self.pool == Pooling::Off {
            return Err(Error::invalid("`pool_minimum` cannot be kept while `pool` is off"));
        }
        Ok(minimums)
    }

    fn check_nix(&self) -> Result<()> {
        let is_one_word = |text: &str| text.chars().all(|c| c.is_ascii_graphic() && c != '#');
        if let Some(url) = self.nix_substituter.iter().find(|url| !is_one_word(url) || !url.contains("://")) {
            return Err(Error::invalid(format!("`nix_substituter` takes a URL, not {url:?}")));
        }
        if let Some(key) = self.nix_trusted_key.iter().find(|key| !is_one_word(key) || !key.contains(':')) {
            return Err(Error::invalid(format!("`nix_trusted_key` takes NAME:KEY, not {key:?}")));
        }
        Ok(())
    }

    pub fn admin_key_hash(&self) -> Result<Option<[u8; 32]>> {
        let Some(digits) = &self.admin_key_sha256 else { return Ok(None) };
        match hex::FromHex::from_hex(digits) {
            Ok(hash) => Ok(Some(hash)),
            Err(_) => {
                Err(Error::invalid("`admin_key_sha256` must be 64 hexadecimal digits: run `mayfly host new-key`"))
            }
        }
    }

    /// Returns the bucket's server, its name, and the prefix within it.
    pub fn bucket(&self) -> Result<Option<[&str; 3]>> {
        let Some(url) = &self.s3_url else { return Ok(None) };
        match split_bucket_url(url.trim_end_matches('/')) {
            Some(parts) => Ok(Some(parts)),
            None => Err(Error::invalid("`s3_url` must be like https://SERVER/BUCKET[/PREFIX]")),
        }
    }

    pub fn dns_servers(&self) -> Result<Vec<SocketAddr>> {
        self.dns.iter().map(|server| dns_server(server)).collect()
    }

    /// Returns the template that each alias stands for.
    pub fn aliases(&self) -> Result<BTreeMap<&str, &str>> {
        let refusal = |pair| Error::invalid(format!("`template_alias` takes ALIAS=TEMPLATE, not {pair:?}"));
        self.template_alias.iter().map(|pair| pair.split_once('=').ok_or_else(|| refusal(pair))).collect()
    }
}

fn without_scheme(url: &str) -> Option<&str> {
    url.strip_prefix("https://").or(url.strip_prefix("http://"))
}

/// Whether `text` has only ASCII letters, digits and the characters of `others`.
fn is_made_of(text: &str, others: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
}

fn is_host_and_port(address: &str) -> bool {
    let Some((host, port)) = address.rsplit_once(':') else { return false };
    is_made_of(host, ".-:[]") && port.parse::<u16>().is_ok()
}

fn is_origin(url: &str) -> bool {
    let host = without_scheme(url).unwrap_or_default().trim_end_matches('/');
    !host.is_empty() && is_made_of(host, ".-:[]")
}

fn is_registry(name: &str) -> bool {
    is_made_of(name, ".-_:/") && name.len() <= 255 && name.split('/').all(|part| !part.is_empty())
}

fn split_bucket_url(url: &str) -> Option<[&str; 3]> {
    let (host, path) = without_scheme(url)?.split_once('/')?;
    let path_is_plain = path.split('/').all(|part| is_made_of(part, "-_.") && !matches!(part, "" | "." | ".."));
    if !path_is_plain || host.is_empty() || host.contains('@') {
        return None;
    }
    let server = &url[..url.len() - path.len() - 1];
    let (name, prefix) = path.split_once('/').unwrap_or((path, ""));
    Some([server, name, prefix])
}

fn dns_server(text: &str) -> Result<SocketAddr> {
    if let Ok(address) = text.parse() {
        return Ok(address);
    }
    match text.parse::<IpAddr>() {
        Ok(address) => Ok(SocketAddr::new(address, 53)),
        Err(_) => Err(Error::invalid(format!("`dns` takes an address with an optional port, not {text:?}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buckets_url_is_split_or_refused() {
        assert_eq!(split_bucket_url("https://s3:9000/b"), Some(["https://s3:9000", "b", ""]));
        assert_eq!(split_bucket_url("http://s3/b/x/y"), Some(["http://s3", "b", "x/y"]));
        for url in ["s3/b", "https://s3", "https:///b", "https://u@s3/b", "https://s3/b/../c", "https://s3/b?x"] {
            assert_eq!(split_bucket_url(url), None, "{url}");
        }
    }
}
