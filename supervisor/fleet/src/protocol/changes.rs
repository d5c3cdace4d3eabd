//! What a host tells of the changes in its ledger.

use std::collections::BTreeMap;

use jiff::Timestamp;
use mayfly_types::{Account, Charges, KeyId, Mib, OrgId, Receipt, Sandbox, Snapshot, Usage};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A change with its number in the outbox. The control planes apply each number once.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub number: i64,
    pub change: Change,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Definition(Proposal),
    Event(Event),
    Usage(Box<UsageEntry>),
    Label(Label),
    Transfer(Transfer),
    Thing(Box<Thing>),
    /// The thing with this id has been deleted.
    Gone(String),
    /// Whether the host has a copy of another host's item.
    Copy {
        id: String,
        is_present: bool,
    },
}

/// One row of a table that every host has a copy of.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    pub table: String,
    /// The row's primary key, as a JSON array.
    pub key: String,
    /// This is `None` if the row has been deleted.
    pub row: Option<Row>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Row {
    /// A blob is an array of its bytes.
    pub columns: BTreeMap<String, Value>,
    /// The key that the row's secrets are sealed under.
    pub owner_key: Option<[u8; 32]>,
}

/// A host's change of a definition. It is refused if another host has changed that row since `based_on`.
#[derive(Serialize, Deserialize)]
pub struct Proposal {
    pub definition: Definition,
    pub based_on: i64,
    /// What no other row of the table may have.
    pub unique_name: Option<String>,
}

/// The definitions that have changed since some version.
#[derive(Default, Serialize, Deserialize)]
pub struct Definitions {
    pub version: i64,
    pub changed: Vec<Definition>,
}

#[derive(Serialize, Deserialize)]
pub struct Event {
    pub org: OrgId,
    pub at: Timestamp,
    pub actor: Option<KeyId>,
    pub action: String,
    pub subject: String,
    pub detail: Value,
}

/// All that a subject has used on one host in one quarter-hour so far.
#[derive(Serialize, Deserialize)]
pub struct UsageEntry {
    pub subject: String,
    pub period: i64,
    pub org: OrgId,
    pub key: Option<String>,
    pub at: Timestamp,
    pub kind: String,
    pub name: Option<String>,
    pub owner: String,
    pub usage: Usage,
    pub charges: Charges,
}

/// One entry of the metadata that usage can be grouped by.
#[derive(Serialize, Deserialize)]
pub struct Label {
    pub subject: String,
    pub name: String,
    pub value: String,
}

/// One transaction of an organization's credits.
#[derive(Serialize, Deserialize)]
pub struct Transfer {
    pub org: OrgId,
    pub at: Timestamp,
    /// The run or the sandbox whose budget is reserved or settled. A grant has none.
    pub subject: Option<String>,
    pub legs: Vec<Leg>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Leg {
    pub account: Account,
    pub amount: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Sandbox,
    Snapshot,
    Template,
    Volume,
    Database,
    /// The volume or a backup of a database.
    DatabasePart,
    Build,
    Run,
    File,
}

/// Something that is on one host, and that requests must be sent there for.
#[derive(Serialize, Deserialize)]
pub struct Thing {
    pub id: String,
    pub org: OrgId,
    pub kind: Kind,
    pub name: Option<String>,
    pub owner: String,
    pub created_at: Timestamp,
    /// What it counts for in a quota of storage.
    pub stored: Mib,
    pub snapshot: Option<Snapshot>,
    pub life: Option<Life>,
    pub movable: Option<Movable>,
    /// Whether it is a volume that no sandbox has.
    #[serde(default)]
    pub is_detached: bool,
}

/// How a sandbox stands.
#[derive(Serialize, Deserialize)]
pub struct Life {
    pub sandbox: Sandbox,
    /// Before the sandbox's end, this has its usage and its resources so far.
    pub receipt: Receipt,
    pub has_ended: bool,
    /// Whether a drain should hibernate it, so that it can move.
    pub moves_on_drain: bool,
}

/// What lets another host take a thing in, once its files are in the bucket.
#[derive(Serialize, Deserialize)]
pub struct Movable {
    /// The name by which the bucket knows the files.
    pub item: String,
    /// This changes whenever copies of it must be brought up to date.
    pub revision: String,
    /// A [`mayfly_sandbox::Portable`], which the control planes keep as it is.
    pub portable: Value,
}

/// Gives the id of the thing that the subject of some usage is. A volume's and a template's have a name after it.
pub fn id_in(subject: &str) -> &str {
    subject.split(' ').next().unwrap_or(subject)
}
