//! Checks the settings, and parses those that are given as text.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use crate::api::network::policy::name_pattern;
use crate::base::error::{Error, Result};
use crate::base::limits;
use crate::host::config::choices::{AcceleratorChoice, VmmChoice};
use crate::host::config::settings::Config;

const PRICES: RangeInclusive<u64> = 0..=1_000_000_000_000;

impl Config {
    /// Each whole number that has bounds: its key, its value and those.
    pub fn bounded(&self) -> Vec<(&'static str, u64, RangeInclusive<u64>)> {
        vec![
            ("kvm_probe_seconds", self.kvm_probe_seconds, 1..=600),
            ("max_bakes", self.max_bakes, 1..=10_000),
            ("pool_size", self.pool_size, 1..=256),
            ("pool_total", self.pool_total, 1..=1024),
            ("pool_seconds", self.pool_seconds, 1..=86_400),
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
        if let Some(range) = self.slot_range.filter(|range| !(16..=29).contains(&range.prefix_len())) {
            return Err(Error::invalid(format!("`slot_range` is {range}; it must be from a /16 to a /29")));
        }
        if self.vmm == VmmChoice::Firecracker && self.accelerator == AcceleratorChoice::Tcg {
            return Err(Error::invalid("`vmm` is `firecracker`, which needs KVM, but `accelerator` is `tcg`"));
        }
        if self.tls_cert.is_some() != self.tls_key.is_some() {
            return Err(Error::invalid("`tls_cert` and `tls_key` go together"));
        }
        let is_domain = |domain: &&String| name_pattern(domain).is_some_and(|name| !name.starts_with('.'));
        if let Some(domain) = self.dns_search.iter().find(|domain| !is_domain(domain)) {
            return Err(Error::invalid(format!("`dns_search` takes domains, not {domain:?}")));
        }
        if let Some(domain) = self.preview_suffix.iter().find(|domain| !is_domain(domain)) {
            return Err(Error::invalid(format!("`preview_suffix` takes a domain, not {domain:?}")));
        }
        self.admin_key_hash()?;
        self.bucket()?;
        self.dns_servers()?;
        self.registries()?;
        let is_origin = |url: &String| {
            let host =
                url.strip_prefix("https://").or(url.strip_prefix("http://")).unwrap_or_default().trim_end_matches('/');
            !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || ".-:[]".contains(c))
        };
        if !self.public_url.iter().all(is_origin) {
            return Err(Error::invalid("`public_url` must be https://HOST[:PORT], with no path"));
        }
        self.aliases().map(drop)
    }

    /// Each registry that is not reached in the usual way, with its mirrors.
    pub fn registries(&self) -> Result<BTreeMap<&str, Vec<&str>>> {
        let is_place = |place: &str| {
            let is_plain = place.chars().all(|c| c.is_ascii_alphanumeric() || ".-_:/".contains(c));
            is_plain && place.len() <= 255 && place.split('/').all(|part| !part.is_empty())
        };
        let mut registries = BTreeMap::<_, Vec<_>>::new();
        for registry in &self.insecure_registry {
            if !is_place(registry) {
                return Err(Error::invalid(format!("`insecure_registry` takes HOST[:PORT], not {registry:?}")));
            }
            registries.entry(registry.as_str()).or_default();
        }
        for pair in &self.registry_mirror {
            let places = pair.split_once('=').filter(|(registry, mirror)| is_place(registry) && is_place(mirror));
            let refusal = || format!("`registry_mirror` takes REGISTRY=MIRROR, with no https://, not {pair:?}");
            let (registry, mirror) = places.ok_or_else(|| Error::invalid(refusal()))?;
            registries.entry(registry).or_default().push(mirror);
        }
        Ok(registries)
    }

    pub fn admin_key_hash(&self) -> Result<Option<[u8; 32]>> {
        let hash = self.admin_key_sha256.as_ref().map(hex::FromHex::from_hex).transpose();
        hash.map_err(|_| Error::invalid("`admin_key_sha256` must be 64 hexadecimal digits: run `mayfly host new-key`"))
    }

    /// The bucket's server, its name, and the prefix within it.
    pub fn bucket(&self) -> Result<Option<[&str; 3]>> {
        let Some(url) = self.s3_url.as_deref().map(|url| url.trim_end_matches('/')) else { return Ok(None) };
        let split = || {
            let rest = url.strip_prefix("https://").or(url.strip_prefix("http://"))?;
            let (server, path) = rest.split_once('/')?;
            let is_plain = |part: &str| part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
            let is_valid = path.split('/').all(|part| is_plain(part) && !matches!(part, "" | "." | ".."));
            let (name, prefix) = path.split_once('/').unwrap_or((path, ""));
            (is_valid && !server.is_empty() && !server.contains('@')).then_some([
                &url[..url.len() - path.len() - 1],
                name,
                prefix,
            ])
        };
        split().map(Some).ok_or_else(|| Error::invalid("`s3_url` must be like https://SERVER/BUCKET[/PREFIX]"))
    }

    pub fn dns_servers(&self) -> Result<Vec<SocketAddr>> {
        let parse = |server: &String| {
            let address = server.parse().or_else(|_| server.parse::<IpAddr>().map(|ip| SocketAddr::new(ip, 53)));
            address.map_err(|_| Error::invalid(format!("`dns` takes an address with an optional port, not {server:?}")))
        };
        self.dns.iter().map(parse).collect()
    }

    /// The template that each alias stands for.
    pub fn aliases(&self) -> Result<BTreeMap<&str, &str>> {
        let refusal = |pair| Error::invalid(format!("`template_alias` takes ALIAS=TEMPLATE, not {pair:?}"));
        self.template_alias.iter().map(|pair| pair.split_once('=').ok_or_else(|| refusal(pair))).collect()
    }
}
