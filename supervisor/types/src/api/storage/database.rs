//! Managed PostgreSQL databases, their backups, and how a sandbox uses one.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::api::storage::kept::Location;
use crate::base::error::Result;
use crate::base::id::SandboxId;
use crate::base::limits;
use crate::base::outcome::ResourceOutcome;
use crate::base::units::{ByteCount, Mib, Micros};
use crate::base::wire::{or_default, present, time_or_never};

/// The start of every database's id.
pub const DATABASE_ID_KIND: &str = "db";
/// PostgreSQL's port, in a database's guest and at a sandbox's gateway.
pub const DATABASE_PORT: u16 = 5432;
/// The variable in which a sandbox's commands find its database.
pub const DATABASE_VARIABLE: &str = "DATABASE_URL";
/// A URL that leads each sandbox to its own database, for programs that start before the sandbox exists.
pub const ANY_SANDBOX_DATABASE_URL: &str = "postgresql://sandbox@169.254.77.1:5432/main?sslmode=disable";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum DatabaseStatus {
    /// It is starting for the first time. A connection waits for that.
    Provisioning,
    Running,
    /// It holds only its volume. A connection wakes it.
    Hibernated,
    Waking,
    /// Its last start failed, and `error` says why. Its data is kept, and the start is tried again.
    Failed,
    /// Not everything of it is confirmed gone yet.
    Deleting,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Database {
    pub id: String,
    pub name: Option<String>,
    pub label: Option<String>,
    pub status: DatabaseStatus,
    pub error: Option<String>,
    pub cpu: u64,
    pub memory_mb: Mib,
    pub storage_mb: Mib,
    /// What its volume really holds, and is billed for.
    pub held_bytes: ByteCount,
    pub always_on: bool,
    pub idle_seconds: u64,
    /// How many clients are connected now.
    pub connections: u64,
    /// Null if it is backed up only on request.
    pub backup_every_seconds: Option<u64>,
    pub keep_backups_seconds: u64,
    /// Why its last scheduled backup failed, if it did.
    pub backup_error: Option<String>,
    pub owner: String,
    pub created_at: Timestamp,
    /// Null if it never expires, or if its time has not begun to run because it is awake.
    pub expires_at: Option<Timestamp>,
    /// What its machines, its volume and its backups have cost so far.
    pub cost_micros: Micros,
    /// The database that it is a branch of, or whose backup it was restored from.
    pub cloned_from: Option<String>,
    /// The sandbox whose own branch it is. It is deleted with that.
    pub sandbox_id: Option<SandboxId>,
    /// In a fleet this is false, since a database is on one host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub survives_host_loss: Option<bool>,
    /// This and the fields below are only for whoever may change the database, and never in a list.
    pub connection_url: Option<String>,
    pub host: Option<String>,
    pub port: Option<u16>,
    pub username: Option<String>,
    pub password: Option<String>,
    /// The name to connect to.
    pub database: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct DatabaseConnection {
    pub connection_url: String,
}

/// Where clients reach the listener.
#[derive(Debug, Clone, PartialEq)]
pub struct DatabaseAddress {
    /// A name, an IPv4 address, or an IPv6 address in brackets.
    pub host: String,
    pub port: u16,
}

impl DatabaseAddress {
    /// Reads `HOST:PORT`.
    pub fn parse(text: &str) -> Option<Self> {
        let (host, port) = text.rsplit_once(':')?;
        let is_plain = host.chars().all(|c| c.is_ascii_alphanumeric() || "_.-:[]".contains(c));
        if host.is_empty() || !is_plain {
            return None;
        }
        Some(Self { host: host.into(), port: port.parse().ok()? })
    }
}

/// A new database, or a branch of one. A branch has its source's sizes by default.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CreateDatabase {
    /// It serves wherever the id does. No other database of the organization may have it.
    pub name: Option<String>,
    /// Free text.
    pub label: Option<String>,
    /// 1 by default.
    pub cpu: Option<u64>,
    /// 1024 by default.
    pub memory_mb: Option<Mib>,
    /// Another way to give the memory: `1g`, `4g` or `16g`.
    pub size: Option<String>,
    /// The size of its volume. 8192 by default.
    pub storage_mb: Option<Mib>,
    /// Whether it stays awake with no connection.
    pub always_on: Option<bool>,
    /// How long it may have no connection before it hibernates. 300 by default.
    pub idle_seconds: Option<u64>,
    /// How often it is backed up. Once a day by default, and null is only on request.
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub backup_every_seconds: Option<Option<u64>>,
    /// How long each backup is kept. 7 days by default.
    pub keep_backups_seconds: Option<u64>,
    /// Whose it is. By default, the person or the name of the key that made it.
    pub owner: Option<String>,
    /// Null or `never` keeps it until it is deleted. By default the organization's retention of volumes holds.
    #[serde(deserialize_with = "time_or_never", skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Option<Timestamp>>,
    /// Restores the backup with this id.
    pub from_backup: Option<String>,
    /// Refused: a branch is of now, and a backup is of the time at which it was taken.
    pub target_time: Option<String>,
}

/// A change of `cpu`, `memory_mb` or `storage_mb` restarts the database.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ChangeDatabase {
    pub label: Option<String>,
    pub cpu: Option<u64>,
    pub memory_mb: Option<Mib>,
    /// It can only grow.
    pub storage_mb: Option<Mib>,
    pub always_on: Option<bool>,
    pub idle_seconds: Option<u64>,
    /// Null is only on request.
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub backup_every_seconds: Option<Option<u64>>,
    /// For backups that are taken from now on.
    pub keep_backups_seconds: Option<u64>,
    pub owner: Option<String>,
    /// Null or `never` keeps it until it is deleted.
    #[serde(deserialize_with = "time_or_never", skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Option<Timestamp>>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct DatabaseFilter {
    /// The size of a page. Without it the list is complete.
    pub limit: Option<u64>,
    /// Starts after the database with this id.
    pub after: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct DatabaseBackup {
    pub id: String,
    pub database_id: String,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    /// What it holds, and is billed for.
    pub held_bytes: ByteCount,
    pub location: Location,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CreateDatabaseBackup {
    /// Null or `never` keeps it as long as its database. By default the database's `keep_backups_seconds` holds.
    #[serde(deserialize_with = "time_or_never", skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Option<Timestamp>>,
}

/// What the deletion of a database would take with it, and what it would leave.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct DatabaseDeletion {
    /// The size of the data that is deleted.
    pub held_bytes: ByteCount,
    /// These are deleted.
    pub backups: Vec<DatabaseBackup>,
    /// How many connections are cut.
    pub connections: u64,
    /// These lose their database, and go on running.
    pub sandboxes: Vec<SandboxId>,
    /// The ids of its branches, which are kept.
    pub branches: Vec<String>,
}

/// What became of each part of a database that has been deleted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct DatabaseReceipt {
    pub id: String,
    pub name: Option<String>,
    pub deleted_at: Timestamp,
    pub cost_micros: Micros,
    pub resources: Vec<ResourceOutcome>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct DatabaseLog {
    /// The end of what PostgreSQL has logged since the supervisor started.
    pub text: String,
}

/// The database that a new sandbox is to have.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct UseDatabase {
    /// Its name or id.
    pub name: String,
    /// Gives the sandbox a branch of its own, which is destroyed with it.
    #[serde(default, deserialize_with = "or_default")]
    pub branch: bool,
}

impl From<String> for UseDatabase {
    fn from(name: String) -> Self {
        Self { name, branch: false }
    }
}

impl UseDatabase {
    pub fn validate(&self) -> Result<()> {
        limits::filled("database.name", &self.name, limits::NAME_BYTES)
    }
}

/// The database that a sandbox has.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SandboxDatabase {
    pub id: String,
    /// Whether it is the sandbox's own branch.
    pub branch: bool,
    /// The guest's `DATABASE_URL`. It holds no secret, and works only from this sandbox.
    pub url: String,
}
