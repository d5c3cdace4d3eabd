//! What the ledger holds of a database, and of a sandbox's role in one. A new field needs a default.

use std::time::Duration;

use jiff::Timestamp;
use mayfly_ledger::vault::Sealed;
use mayfly_tenancy::{Caller, DatabaseOwner};
use mayfly_types::{Code, DATABASE_ID_KIND, Error, KeyId, OrgId, Reference, SandboxId, random_bytes};
use serde::{Deserialize, Serialize};

use crate::model::scram::Verifier;
use crate::model::settings::Settings;

/// The name inside PostgreSQL that every URL leads to.
pub const DEFAULT_DATABASE: &str = "main";

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Its create has not been answered, so a crash leads to its deletion.
    Making,
    Ready,
    Deleting,
}

/// The column `databases.record`. The database's expiry is that of its volume.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    /// This is also the name of its volume, and of its owner's role.
    pub id: String,
    pub org: OrgId,
    pub name: Option<String>,
    pub owner: String,
    /// The key that made it.
    pub key: KeyId,
    pub state: State,
    pub settings: Settings,
    pub credentials: Sealed,
    pub created_at: Timestamp,
    pub cloned_from: Option<String>,
    /// The sandbox whose own branch it is.
    pub sandbox: Option<SandboxId>,
    /// Whether it is started again, with no connection, when its server is found gone.
    pub is_awake: bool,
    pub has_run: bool,
    pub next_backup_at: Option<Timestamp>,
    pub backup_error: Option<String>,
    /// The parts that its deletion has confirmed gone so far.
    pub released: Vec<Part>,
}

/// One part of a database, as its receipt names it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Part {
    pub kind: String,
    pub name: String,
}

impl Record {
    /// Tells whether a caller may know of it, branch it, and give it to sandboxes.
    pub fn is_visible_to(&self, caller: &Caller) -> bool {
        self.org == caller.org.id && self.state != State::Making && caller.may_use(&self.owner, &self.id)
    }

    /// Gives its name, or else its id.
    pub fn called(&self) -> &str {
        self.name.as_deref().unwrap_or(&self.id)
    }

    pub fn whose(&self) -> DatabaseOwner {
        DatabaseOwner {
            database: self.id.clone(),
            org: self.org.clone(),
            name: self.owner.clone(),
            key: self.key.clone(),
        }
    }

    /// Gives how long it may go without a connection.
    pub fn idle_limit(&self) -> Option<Duration> {
        (!self.settings.always_on).then_some(Duration::from_secs(self.settings.idle_seconds))
    }

    pub fn schedule_backup(&mut self, now: Timestamp) {
        self.next_backup_at = self.settings.backup_every_seconds.map(|seconds| now + Duration::from_secs(seconds));
    }

    /// Refuses a database that is on its way out.
    pub fn require_present(&self) -> Result<(), Error> {
        if self.state == State::Deleting {
            return Err(Code::Conflict.with(format!("database {} is being deleted", self.called())));
        }
        Ok(())
    }
}

pub fn no_such_database(named: &str) -> Error {
    Code::NotFound.with(format!("there is no database {:?}", format!("{named:.128}")))
}

/// Tells whether a role's name is one that the supervisor gives out: the id of a database or of a sandbox.
pub fn is_managed_role(name: &str) -> bool {
    Reference::of(DATABASE_ID_KIND, name) == Reference::Id || Reference::of_sandbox(name) == Reference::Id
}

/// The owner's password, which is stored only sealed.
#[derive(Clone, Serialize, Deserialize)]
pub struct Credentials {
    pub password: String,
    pub verifier: Verifier,
}

impl Credentials {
    pub fn generate() -> Self {
        let password = hex::encode(random_bytes::<24>());
        Self { verifier: Verifier::new(&password, random_bytes()), password }
    }
}

/// The column `database_roles.record`. The role's name is its sandbox's id.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SandboxRole {
    pub sandbox: SandboxId,
    pub database: String,
    /// The sandboxes that it is a fork of. Programs that it has inherited still give their names.
    pub ancestors: Vec<SandboxId>,
}
