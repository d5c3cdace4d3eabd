//! Creating and describing sandboxes.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::api::network::connection::Grant;
use crate::api::network::policy::NetworkPolicy;
use crate::api::network::preview::Visibility;
use crate::api::sandbox::name::check_name;
use crate::api::sandbox::origin::{
    DEFAULT_TEMPLATE, DOCKER_TEMPLATE, INTERPRETER_TEMPLATE, POSTGRESQL_TEMPLATE, RunAs, Source,
};
use crate::api::storage::database::{DATABASE_ID_KIND, DATABASE_VARIABLE, SandboxDatabase, UseDatabase};
use crate::api::storage::volume::{AttachVolume, Mount};
use crate::base::error::{Code, Error, Result};
use crate::base::id::SandboxId;
use crate::base::limits;
use crate::base::units::{Mib, Micros};
use crate::base::wire::{names_or_objects, optional_name_or_object, or_default, present};

pub const DEFAULT_TTL_SECONDS: u64 = 300;

#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CreateSandbox {
    /// It serves wherever the id does. No other sandbox of the organization may have it until this one has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// `NAME` or `NAME@DIGEST`. `base` by default. Its sizes are the defaults of the next three.
    pub template: Option<String>,
    /// 1 by default.
    pub cpu: Option<u64>,
    /// 512 by default.
    pub memory_mb: Option<Mib>,
    /// The writable disk. 4096 by default.
    pub disk_mb: Option<Mib>,
    #[serde(deserialize_with = "or_default")]
    pub metadata: BTreeMap<String, String>,
    /// Variables for every command.
    #[serde(deserialize_with = "or_default")]
    pub env: BTreeMap<String, String>,
    /// Variables for every command that are stored only encrypted, and masked in the console log.
    #[serde(deserialize_with = "or_default")]
    pub secret_env: BTreeMap<String, String>,
    /// How long the sandbox may be idle. 300 by default.
    pub ttl_seconds: Option<u64>,
    /// How long it may live, busy or not. Unlimited by default.
    pub max_lifetime_seconds: Option<u64>,
    /// How long it may go without a heartbeat, busy or not. The time starts again when a supervisor starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub heartbeat_seconds: Option<u64>,
    pub network: Option<NetworkPolicy>,
    /// What idleness leads to. `destroy` by default.
    pub on_idle: Option<OnIdle>,
    /// `true` means `on_idle: "hibernate"`.
    pub persistent: Option<bool>,
    /// Starts as this snapshot was. Its template, size, variables and network policy are the defaults.
    pub from_snapshot: Option<String>,
    /// With `from_snapshot`: boots from its disk, and leaves its memory and running programs behind.
    pub cold: Option<bool>,
    #[serde(deserialize_with = "or_default")]
    pub volumes: Vec<AttachVolume>,
    /// Who may open its previews. By default, as its template or its organization has chosen.
    pub previews: Option<Visibility>,
    /// Whose it is. By default, the person or the name of the key that made it.
    pub owner: Option<String>,
    /// What its code may call through its gateway, with no credential. A string is a connection's name.
    #[serde(deserialize_with = "names_or_objects")]
    pub connections: Vec<Grant>,
    /// The `Host` header that its previews get, in place of their own name. `${PORT}` stands for the port.
    pub preview_host: Option<String>,
    /// The most calls that it may make to its connections. Unlimited by default.
    pub max_connection_calls: Option<u64>,
    /// The models that its code may call through its gateway, with no key. This needs `max_cost_micros`.
    #[serde(deserialize_with = "or_default")]
    pub models: Vec<String>,
    /// The most that calls through its gateway may cost, its forks' included. All of it is reserved from the credits.
    pub max_cost_micros: Option<Micros>,
    /// The database that its `DATABASE_URL` leads to, whatever its network policy. A string is a database's name.
    #[serde(deserialize_with = "optional_name_or_object", skip_serializing_if = "Option::is_none")]
    pub database: Option<UseDatabase>,
    /// The labels that its host must have. In a fleet, each host also has the labels `host` and `processor`.
    #[serde(deserialize_with = "or_default", skip_serializing_if = "BTreeMap::is_empty")]
    pub host_labels: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnIdle {
    #[default]
    Destroy,
    Hibernate,
}

/// Merges `on_idle` and `persistent`, which are two spellings of one choice.
fn idle_choice(on_idle: Option<OnIdle>, persistent: Option<bool>) -> Result<Option<OnIdle>> {
    let implied = persistent.map(|persistent| if persistent { OnIdle::Hibernate } else { OnIdle::Destroy });
    match (on_idle, implied) {
        (Some(one), Some(other)) if one != other => Err(Error::invalid("`on_idle` and `persistent` disagree")),
        (one, other) => Ok(one.or(other)),
    }
}

impl CreateSandbox {
    pub fn template(&self) -> &str {
        self.template.as_deref().unwrap_or(DEFAULT_TEMPLATE)
    }

    pub fn on_idle(&self) -> Result<OnIdle> {
        let chosen = idle_choice(self.on_idle, self.persistent)?;
        Ok(chosen.unwrap_or_default())
    }

    pub fn shape(&self, default: Shape) -> Shape {
        Shape {
            cpu: self.cpu.unwrap_or(default.cpu),
            memory_mb: self.memory_mb.unwrap_or(default.memory_mb),
            disk_mb: self.disk_mb.unwrap_or(default.disk_mb),
        }
    }

    pub fn validate(&self) -> Result<()> {
        self.name.as_deref().map(check_name).transpose()?;
        limits::filled("template", self.template(), limits::NAME_BYTES)?;
        self.shape(Shape::default()).validate().map_err(|error| Code::ImpossibleSize.with(error))?;
        limits::metadata(&self.metadata)?;
        limits::env("env", &self.env)?;
        limits::env("secret_env", &self.secret_env)?;
        if let Some(name) = self.env.keys().find(|name| self.secret_env.contains_key(*name)) {
            return Err(Error::invalid(format!("{name:?} is in both `env` and `secret_env`")));
        }
        limits::seconds("ttl_seconds", self.ttl_seconds)?;
        limits::seconds("max_lifetime_seconds", self.max_lifetime_seconds)?;
        limits::seconds("heartbeat_seconds", self.heartbeat_seconds)?;
        if let Some(network) = &self.network {
            network.rules()?;
        }
        match &self.from_snapshot {
            Some(id) => limits::filled("from_snapshot", id, limits::NAME_BYTES)?,
            None if self.cold == Some(true) => return Err(Error::invalid("`cold` goes with `from_snapshot`")),
            None => {}
        }
        limits::owner(self.owner.as_deref())?;
        limits::host_labels("host_labels", &self.host_labels)?;
        Grant::validate_all(&self.connections)?;
        if let Some(host) = &self.preview_host {
            limits::filled("preview_host", host, limits::NAME_BYTES)?;
            if !host.replace("${PORT}", "").chars().all(|c| c.is_ascii_alphanumeric() || "._-:".contains(c)) {
                return Err(Error::invalid(format!("`preview_host` is {host:?}; it must be a host name and a port")));
            }
        }
        limits::at_most("models", self.models.len(), limits::CONNECTIONS_PER_RUN, "entries")?;
        match self.max_cost_micros {
            Some(budget) => limits::within("max_cost_micros", budget.0, limits::MICROS)?,
            None if !self.models.is_empty() => return Err(Error::invalid("`models` needs `max_cost_micros`")),
            None => {}
        }
        if let Some(database) = &self.database {
            database.validate()?;
            if self.env.contains_key(DATABASE_VARIABLE) || self.secret_env.contains_key(DATABASE_VARIABLE) {
                return Err(Error::invalid(format!("`database` sets {DATABASE_VARIABLE}, so the request cannot")));
            }
        }
        self.on_idle()?;
        Ok(())
    }
}

/// A machine's size. Each shape of a template has a bake of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
pub struct Shape {
    pub cpu: u64,
    pub memory_mb: Mib,
    pub disk_mb: Mib,
}

impl Default for Shape {
    fn default() -> Self {
        Self { cpu: 1, memory_mb: Mib(512), disk_mb: Mib(4096) }
    }
}

impl Shape {
    /// Gives the size of a built-in template's sandboxes, unless a request says otherwise.
    pub fn of_built_in(template: &str) -> Self {
        match template {
            INTERPRETER_TEMPLATE => Self { memory_mb: Mib(1024), ..Self::default() },
            DOCKER_TEMPLATE => Self { memory_mb: Mib(2048), disk_mb: Mib(8192), ..Self::default() },
            POSTGRESQL_TEMPLATE => Self { memory_mb: Mib(1024), disk_mb: Mib(512), ..Self::default() },
            _ => Self::default(),
        }
    }

    pub fn validate(&self) -> Result<()> {
        limits::within("cpu", self.cpu, limits::CPU)?;
        limits::within("memory_mb", self.memory_mb.0, limits::MEMORY_MB)?;
        limits::within("disk_mb", self.disk_mb.0, limits::DISK_MB)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Creating,
    Running,
    /// Its processors are stopped, and it keeps its memory.
    Paused,
    /// It is in the store, and holds nothing else on the host. It wakes when it is used.
    Hibernated,
    /// Ended, but not everything is confirmed gone yet.
    Draining,
    Destroyed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum BootMode {
    /// Restored from a snapshot that was there already.
    Snapshot,
    /// Waited for the template to be booted and snapshotted in this shape first.
    Bake,
    /// Booted from a snapshot's disk.
    Cold,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Sandbox {
    pub id: SandboxId,
    pub name: Option<String>,
    pub template: String,
    #[serde(flatten)]
    pub shape: Shape,
    pub status: Status,
    pub created_at: Timestamp,
    pub metadata: BTreeMap<String, String>,
    pub boot_ms: Option<u64>,
    pub boot_mode: Option<BootMode>,
    pub ttl_seconds: u64,
    /// When its maximum lifetime ends.
    pub expires_at: Option<Timestamp>,
    /// How long it may go without a heartbeat.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub heartbeat_seconds: Option<u64>,
    pub network: NetworkPolicy,
    /// Whether idleness hibernates it rather than destroy it.
    #[serde(default)]
    pub persistent: bool,
    #[serde(default)]
    pub owner: String,
    /// How long it may stay hibernated. Null is for ever.
    pub keep_hibernated_seconds: Option<u64>,
    #[serde(default)]
    pub volumes: Vec<Mount>,
    #[serde(default)]
    pub previews: Visibility,
    pub from_snapshot: Option<String>,
    pub forked_from: Option<SandboxId>,
    /// The id that all forks of one instant share.
    pub tree_id: Option<String>,
    /// The version that it was created from, for one of its organization's templates.
    pub template_digest: Option<String>,
    #[serde(flatten)]
    pub run_as: RunAs,
    /// The commit, if it is an environment of a repository.
    pub source: Option<Source>,
    /// The build, bake, run or database that holds it. Nobody else can enter it.
    pub purpose: Option<String>,
    #[serde(default)]
    pub connections: Vec<Grant>,
    pub max_connection_calls: Option<u64>,
    pub preview_host: Option<String>,
    #[serde(default)]
    pub models: Vec<String>,
    /// The budget for calls through its gateway. A fork shares that of its source.
    pub max_cost_micros: Option<Micros>,
    /// Whether its disk is in the host's memory, and its console is never read.
    #[serde(default)]
    pub in_memory: bool,
    /// If it has one, `ttl_seconds` runs whether it is busy or not, from when that was set or the sandbox last woke.
    pub lease: Option<Lease>,
    /// Whether it is hibernated on the terms that it boots from its disk.
    #[serde(default)]
    pub wakes_cold: bool,
    /// Why the host has stopped its guest, if it has. Its status is then `paused`, and it goes on by itself.
    pub stall: Option<Stall>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub database: Option<SandboxDatabase>,
    /// In a fleet, the host that has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// The labels that any host of it must have.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub host_labels: BTreeMap<String, String>,
    /// In a fleet, whether it is hibernated in the bucket, and so can wake on another host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub survives_host_loss: Option<bool>,
}

impl Sandbox {
    /// Tells whether it is the machine in which a managed database runs.
    pub fn runs_database(&self) -> bool {
        self.purpose.as_ref().is_some_and(|purpose| purpose.starts_with(DATABASE_ID_KIND))
    }
}

/// A guest that waits because the host is short of something.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Stall {
    pub cause: StallCause,
    pub since: Timestamp,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum StallCause {
    HostDiskFull,
}

/// The terms of a sandbox that was made through E2B's API.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Lease {
    /// Whether a call wakes the hibernated sandbox. If not, it refuses calls until it is woken.
    pub wakes_on_use: bool,
    /// Whether the hibernation at the end of its time keeps its memory. If not, it wakes cold.
    pub keeps_memory: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SandboxFilter {
    /// `KEY=VALUE`, repeatable. All must match.
    pub metadata: Vec<String>,
    /// Sandboxes still being created are listed only when asked for.
    #[param(inline)]
    pub status: Option<Status>,
    /// The size of a page. Without it the list is complete.
    pub limit: Option<u64>,
    /// Starts after the sandbox with this id.
    pub after: Option<String>,
}

/// Splits `KEY=VALUE` filters.
pub fn metadata_filter(pairs: &[String]) -> Result<Vec<(String, String)>> {
    limits::at_most("metadata", pairs.len(), limits::METADATA_ENTRIES, "filters")?;
    let mut filters = Vec::new();
    for pair in pairs {
        let Some((key, value)) = pair.split_once('=') else {
            return Err(Error::invalid(format!("`metadata` takes KEY=VALUE, not {pair:?}")));
        };
        filters.push((key.to_owned(), value.to_owned()));
    }
    Ok(filters)
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Lifecycle {
    pub ttl_seconds: u64,
    pub persistent: bool,
    pub on_idle: OnIdle,
    pub idle_seconds: u64,
    pub expires_at: Option<Timestamp>,
    pub owner: String,
    pub keep_hibernated_seconds: Option<u64>,
    /// While it is hibernated: when it is destroyed unless it wakes first. Null is never.
    pub hibernated_until: Option<Timestamp>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ChangeLifecycle {
    /// The idle time starts again from now.
    pub ttl_seconds: Option<u64>,
    pub on_idle: Option<OnIdle>,
    /// `true` means `on_idle: "hibernate"`.
    pub persistent: Option<bool>,
    pub owner: Option<String>,
    /// How long it may stay hibernated. Null is for ever.
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub keep_hibernated_seconds: Option<Option<u64>>,
}

impl ChangeLifecycle {
    pub fn on_idle(&self) -> Result<Option<OnIdle>> {
        idle_choice(self.on_idle, self.persistent)
    }

    pub fn validate(&self) -> Result<()> {
        limits::seconds("ttl_seconds", self.ttl_seconds)?;
        limits::seconds("keep_hibernated_seconds", self.keep_hibernated_seconds.flatten())?;
        limits::owner(self.owner.as_deref())?;
        self.on_idle()?;
        Ok(())
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Wake {
    /// Boots from its disk, and leaves its memory and running programs behind.
    pub cold: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct NewStatus {
    pub status: Status,
}
