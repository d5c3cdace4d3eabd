//! Lists every setting with its default. The comments on the fields are the text of `--help`.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::Parser;
use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Serialize};

use crate::base::units::{Mib, Micros};
use crate::host::config::choices::{AcceleratorChoice, LauncherChoice, LogFormat, OnStop, Pooling, VmmChoice};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, Parser)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Holds the ledger, the store and running machines
    #[arg(long, value_name = "DIR", default_value = "/var/lib/mayfly")]
    pub data_dir: PathBuf,
    /// The API's address
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7878")]
    pub listen: SocketAddr,
    /// Serves HTTPS with this certificate chain, in PEM
    #[arg(long, value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
    /// Where MCP clients reach the API, such as https://mayfly.example.com [default: what each request says]
    #[arg(long, value_name = "URL")]
    pub public_url: Option<String>,
    /// A second address, at which only databases are served [default: they are served at `listen`]
    #[arg(long, value_name = "ADDR")]
    pub database_listen: Option<SocketAddr>,
    /// Where clients reach databases, as their URLs give it [default: what each request says]
    #[arg(long, value_name = "HOST:PORT")]
    pub database_address: Option<String>,
    /// Serves each sandbox's ports at PORT-ID.DOMAIN
    #[arg(long, value_name = "DOMAIN")]
    pub preview_suffix: Option<String>,
    /// The key that seals secrets; made if absent [default: the systemd credential mayfly.master-key, else master.key in the data directory]
    #[arg(long, value_name = "FILE")]
    pub master_key_file: Option<PathBuf>,
    /// The SHA-256 of an admin key, from `mayfly host new-key` [default: a key is made, and written to admin.key]
    #[arg(long, value_name = "HEX")]
    pub admin_key_sha256: Option<String>,
    /// The data directory will not survive a reboot, so refuse whatever must
    #[arg(long)]
    pub volatile: bool,
    /// Serve /v1/host, and report to the console. The appliance sets this
    #[arg(long)]
    pub appliance: bool,
    /// Where logs go
    #[arg(long, value_enum, default_value = "auto")]
    pub log_format: LogFormat,
    /// Holds the guest's kernel, initramfs and roots [default: `guest` beside this program, else ../lib/mayfly/guest]
    #[arg(long, value_name = "DIR")]
    pub guest_dir: Option<PathBuf>,
    /// The virtual machine monitor of new sandboxes
    #[arg(long, value_enum, default_value = "qemu")]
    pub vmm: VmmChoice,
    /// Firecracker 1.16.1 or later
    #[arg(long, value_name = "PROGRAM", default_value = "firecracker")]
    pub firecracker: PathBuf,
    /// QEMU 8.2 or later
    #[arg(long, value_name = "PROGRAM", default_value = "qemu-system-x86_64")]
    pub qemu: PathBuf,
    /// What runs the guests
    #[arg(long, value_enum, default_value = "auto")]
    pub accelerator: AcceleratorChoice,
    /// How long a guest may take to boot when KVM is tried
    #[arg(long, value_name = "SECONDS", default_value = "10")]
    pub kvm_probe_seconds: u64,
    /// What holds each VM to its limits
    #[arg(long, value_enum, default_value = "auto")]
    pub launcher: LauncherChoice,
    /// What SIGTERM and SIGINT do to running sandboxes
    #[arg(long, value_enum, default_value = "keep")]
    pub on_stop: OnStop,
    /// Another name for a built-in template (repeatable)
    #[arg(long, value_name = "ALIAS=TEMPLATE")]
    pub template_alias: Vec<String>,
    /// Where builds, podman and Docker look first for a registry's images, such as docker.io=mirror.example.com (repeatable)
    #[arg(long, value_name = "REGISTRY=MIRROR")]
    pub registry_mirror: Vec<String>,
    /// A registry or mirror that builds, podman and Docker may reach by plain HTTP, or with any certificate (repeatable)
    #[arg(long, value_name = "HOST[:PORT]")]
    pub insecure_registry: Vec<String>,
    /// A binary cache from which flakes get their packages (repeatable) [default: Nix's own, https://cache.nixos.org]
    #[arg(long, value_name = "URL")]
    pub nix_substituter: Vec<String>,
    /// A public key by which a binary cache's packages may be signed, beside that of Nix's own cache (repeatable)
    #[arg(long, value_name = "NAME:KEY")]
    pub nix_trusted_key: Vec<String>,
    /// How many of an organization's builds run side by side
    #[arg(long, value_name = "COUNT", default_value = "4")]
    pub builds_at_once: u64,
    /// How many bakes of built-in templates are kept; the least recently used go first
    #[arg(long, value_name = "COUNT", default_value = "32")]
    pub max_bakes: u64,
    /// What is made ahead for templates that are busy. Unless this is off, the built-in templates are baked ahead too
    #[arg(long, value_enum, default_value = "warm")]
    pub pool: Pooling,
    /// The most spare machines for one template and size
    #[arg(long, value_name = "COUNT", default_value = "4")]
    pub pool_size: u64,
    /// The most spare machines for all templates together
    #[arg(long, value_name = "COUNT", default_value = "16")]
    pub pool_total: u64,
    /// For how long a create counts as demand
    #[arg(long, value_name = "SECONDS", default_value = "120")]
    pub pool_seconds: u64,
    /// Spares to keep whatever the demand, for a built-in template or an organization's own (repeatable)
    #[arg(long, value_name = "[ORG/]TEMPLATE=COUNT")]
    pub pool_minimum: Vec<String>,
    /// After how long without work a guest's caches are taken back, and its memory goes to any swap
    #[arg(long, value_name = "SECONDS", default_value = "300")]
    pub reclaim_idle_seconds: u64,
    /// Stop a guest for all the copying of a snapshot or a fork, instead of copying most of it while the guest runs
    #[arg(long)]
    pub stop_for_snapshots: bool,
    /// Give new guests no balloon, so that the memory which they free is not taken back
    #[arg(long)]
    pub no_balloon: bool,

    /// The most that unpacked snapshots may take on disk; the least recently used go first
    #[arg(long, value_name = "MIB", default_value = "16384")]
    pub image_cache_mb: Mib,
    /// The most that an imported snapshot or volume may unpack to
    #[arg(long, value_name = "MIB", default_value = "65536")]
    pub max_import_mb: Mib,
    /// How long before something expires an event warns of it
    #[arg(long, value_name = "SECONDS", default_value = "86400")]
    pub expiry_warning_seconds: u64,
    /// The bucket for unused snapshots and hibernated sandboxes, as https://SERVER/BUCKET[/PREFIX]
    #[arg(long, value_name = "URL")]
    pub s3_url: Option<String>,
    /// The bucket's region
    #[arg(long, value_name = "REGION", default_value = "us-east-1")]
    pub s3_region: String,
    /// The id of the bucket's key [default: the variable AWS_ACCESS_KEY_ID]
    #[arg(long, value_name = "ID")]
    pub s3_access_key_id: Option<String>,
    /// The secret of the bucket's key. Others can read a flag, so prefer the file [default: the variable AWS_SECRET_ACCESS_KEY]
    #[arg(long, value_name = "SECRET")]
    pub s3_secret_access_key: Option<String>,
    /// How long a snapshot or hibernated sandbox stays unused before it moves to the bucket
    #[arg(long, value_name = "SECONDS", default_value = "86400")]
    pub tier_after_seconds: u64,
    /// Memory that admission leaves to the host
    #[arg(long, value_name = "MIB", default_value = "1024")]
    pub reserve_memory_mb: Mib,
    /// Guests' memory may add up to this many times the host's, less its reserve
    #[arg(long, value_name = "FACTOR", default_value = "6")]
    pub memory_overcommit: f64,
    /// Space on the data directory's filesystem that admission leaves free
    #[arg(long, value_name = "MIB", default_value = "1024")]
    pub reserve_disk_mb: Mib,
    /// Guests' disks and volumes may add up to this many times the filesystem's space, less its reserve
    #[arg(long, value_name = "FACTOR", default_value = "32")]
    pub disk_overcommit: f64,
    /// The first of 16,384 uids for VMMs [default: a block chosen by the instance id]
    #[arg(long, value_name = "UID")]
    pub uid_base: Option<u32>,

    /// Addresses for network slots, four each [default: a private /16 that no route overlaps]
    #[arg(long, value_name = "CIDR")]
    pub slot_range: Option<Ipv4Net>,
    /// How many free slots are built ahead
    #[arg(long, value_name = "COUNT", default_value = "8")]
    pub spare_slots: u64,
    /// A private range that guests may reach, within their own policy (repeatable)
    #[arg(long, value_name = "CIDR")]
    pub allow_guest_egress: Vec<Ipv4Net>,
    /// A private or loopback range that users may have the supervisor call (repeatable)
    #[arg(long, value_name = "CIDR")]
    pub allow_outbound: Vec<IpNet>,
    /// A DNS server (repeatable) [default: those of /etc/resolv.conf]
    #[arg(long, value_name = "ADDR[:PORT]")]
    pub dns: Vec<String>,
    /// A domain in which to look up short names (repeatable)
    #[arg(long, value_name = "DOMAIN")]
    pub dns_search: Vec<String>,
    /// Certificate authorities that guests and the supervisor trust beside the usual ones, in PEM
    #[arg(long, value_name = "FILE")]
    pub ca_file: Option<PathBuf>,
    /// An HTTP proxy for guests and the supervisor. Guests do not get its credentials
    #[arg(long, value_name = "URL")]
    pub proxy: Option<String>,
    /// A domain, address or CIDR that is reached without the proxy (repeatable)
    #[arg(long, value_name = "DESTINATION")]
    pub no_proxy: Vec<String>,

    /// Each VM's network rate, each way; 0 for no limit
    #[arg(long, value_name = "MBIT_PER_S", default_value = "1000")]
    pub vm_network_mbit: u64,
    /// Each VM's open connections
    #[arg(long, value_name = "COUNT", default_value = "4096")]
    pub vm_connections: u64,
    /// Each VM's disk rate; 0 for no limit
    #[arg(long, value_name = "MIB_PER_S", default_value = "400")]
    pub vm_disk_mb_per_second: u64,
    /// Each VM's disk operations a second; 0 for no limit
    #[arg(long, value_name = "COUNT", default_value = "20000")]
    pub vm_disk_iops: u64,

    /// How often usage is recorded
    #[arg(long, value_name = "SECONDS", default_value = "10")]
    pub meter_seconds: u64,
    /// The price of an hour of one processor
    #[arg(long, value_name = "MICROS", default_value = "0")]
    pub price_cpu_hour: Micros,
    /// The price of a GiB of guest memory for an hour
    #[arg(long, value_name = "MICROS", default_value = "0")]
    pub price_memory_gib_hour: Micros,
    /// The price of a GiB on disk for a month of 730 hours
    #[arg(long, value_name = "MICROS", default_value = "0")]
    pub price_storage_gib_month: Micros,
    /// The price of a GiB that a guest sends
    #[arg(long, value_name = "MICROS", default_value = "0")]
    pub price_egress_gib: Micros,
    /// The price of a GiB that a guest receives
    #[arg(long, value_name = "MICROS", default_value = "0")]
    pub price_ingress_gib: Micros,
    /// The price of a run's call to a connection
    #[arg(long, value_name = "MICROS", default_value = "0")]
    pub price_connection_call: Micros,
    /// The price of a run's request to a web site
    #[arg(long, value_name = "MICROS", default_value = "0")]
    pub price_web_request: Micros,
    /// What zero data retention adds to a run's cost
    #[arg(long, value_name = "PERCENT", default_value = "10")]
    pub zero_retention_surcharge_percent: u64,
    /// How long a run with zero data retention keeps its events after its end
    #[arg(long, value_name = "SECONDS", default_value = "300")]
    pub zero_retention_events_seconds: u64,
    /// How long a run with zero data retention keeps output that nobody reads
    #[arg(long, value_name = "SECONDS", default_value = "3000")]
    pub zero_retention_output_seconds: u64,

    /// How often the host is checked against the ledger, and old records are deleted
    #[arg(long, value_name = "SECONDS", default_value = "30")]
    pub reconcile_seconds: u64,
    /// How long a receipt is kept after its confirmation
    #[arg(long, value_name = "DAYS", default_value = "90")]
    pub keep_receipts_days: f64,
    /// How long events are kept
    #[arg(long, value_name = "DAYS", default_value = "90")]
    pub keep_events_days: f64,
    /// How long usage is kept
    #[arg(long, value_name = "DAYS", default_value = "400")]
    pub keep_usage_days: f64,
    /// How long a run is kept after its end, with its events and files
    #[arg(long, value_name = "DAYS", default_value = "30")]
    pub keep_runs_days: f64,

    /// Joins the fleet whose control planes have their `fleet_listen` here
    #[arg(long, value_name = "HOST:PORT")]
    pub join_address: Option<String>,
    /// A token from `mayfly fleet token`. Others can read a flag, so prefer the file
    #[arg(long, value_name = "TOKEN")]
    pub join_token: Option<String>,
    /// In a fleet, where a host listens for control planes, and a control plane for hosts
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:7880")]
    pub fleet_listen: SocketAddr,
    /// Where control planes reach this host [default: its address on the route to `join_address`]
    #[arg(long, value_name = "HOST:PORT")]
    pub fleet_address: Option<String>,
    /// The name under which this host joins [default: the machine's own]
    #[arg(long, value_name = "NAME")]
    pub host_name: Option<String>,
    /// A label of this host, which a create can ask for (repeatable)
    #[arg(long, value_name = "KEY=VALUE")]
    pub host_label: Vec<String>,
    /// A control plane's database, as postgresql://USER:PASSWORD@SERVER/NAME. Others can read a flag, so prefer the file
    #[arg(long, value_name = "URL")]
    pub postgres_url: Option<String>,
    /// After how long without a word a control plane counts a host as unreachable
    #[arg(long, value_name = "SECONDS", default_value = "15")]
    pub lease_seconds: u64,
}

impl Default for Config {
    fn default() -> Self {
        Self::parse_from(["mayflyd"])
    }
}
