//! What the supervisor knows about a sandbox. `db::stored` says how the ledger holds it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use mayfly_chunks::Digest;
use mayfly_ledger::vault::Sealed;
use mayfly_net::Traffic;
use mayfly_types::platform::Software;
use mayfly_types::{Accelerator, DATABASE_VARIABLE, Kept, KeyId, MachineId, Reason, Sandbox, Status, Usage};

use crate::model::boot_files::BootFiles;

/// A sandbox as callers see it, and what the supervisor needs in order to meter, save and adopt it.
#[derive(Clone)]
pub struct Record {
    /// The status here is `creating`, `running` or `hibernated`. `paused` and an [`Ending`] override it.
    pub sandbox: Sandbox,
    /// The key that created the sandbox.
    pub key: KeyId,
    /// The machine that the sandbox has, or last had.
    pub machine: MachineRecord,
    /// The values of `secret_env`, kept only to mask them in the console log.
    pub secrets: Option<Sealed>,
    /// `env` and `secret_env`, for a cold boot and for the snapshots and forks that are made from the sandbox.
    pub variables: Option<Sealed>,
    /// The name of the stored reply to the sandbox's create, once there is one.
    pub reply: Option<String>,
    /// This is `None` until the create has finished, and while the sandbox is hibernated in the store.
    pub origin: Option<Origin>,
    pub paused: Option<Paused>,
    pub woken: Option<Woken>,
    /// The end of the console log, while the sandbox is hibernated.
    pub console_tail: String,
}

/// A sandbox's machine, and what its counters read before the sandbox had it.
#[derive(Clone)]
pub struct MachineRecord {
    pub id: MachineId,
    /// What had passed through the machine's network slot already.
    pub traffic_before: Traffic,
    /// What the machine used while it was a spare.
    pub cpu_ms_before: u64,
    /// The boot of the host in which the machine was made.
    pub host_boot_id: String,
}

/// What a machine was started from.
#[derive(Clone)]
pub struct Origin {
    pub boot: BootFiles<Digest>,
    /// Whether the boot files are sure to be in the store.
    pub is_stored: bool,
    /// The saved memory that the guest resumed from, or `None` if it booted.
    pub memory: Option<Digest>,
    pub software: Software,
    pub accelerator: Accelerator,
}

/// How a paused guest was stopped.
#[derive(Clone, Copy)]
pub struct Paused {
    /// Whether the guest flushed its disks first.
    pub is_flushed: bool,
}

/// A sandbox's latest wake. Its present machine's counters start from there.
#[derive(Clone, Copy)]
pub struct Woken {
    pub at: Timestamp,
    /// What the sandbox had used by then.
    pub usage: Usage,
}

/// Why and when a sandbox ended, and what its receipt says about that.
#[derive(Clone)]
pub struct Ending {
    pub at: Timestamp,
    pub reason: Reason,
    pub console_tail: String,
    pub notes: Vec<String>,
    /// The snapshots and volumes that outlive the sandbox.
    pub kept: Vec<Kept>,
}

impl Record {
    pub fn new(sandbox: Sandbox, key: KeyId, machine: MachineRecord) -> Self {
        Self {
            sandbox,
            key,
            machine,
            secrets: None,
            variables: None,
            reply: None,
            origin: None,
            paused: None,
            woken: None,
            console_tail: String::new(),
        }
    }

    /// Gives the status that the ledger has for a sandbox that has not ended.
    pub fn status(&self) -> Status {
        match self.sandbox.status {
            Status::Running if self.paused.is_some() => Status::Paused,
            status => status,
        }
    }

    /// Tells whether the sandbox is hibernated, but its disk is still in its last machine's directory, and not in the store.
    pub fn has_disk_in_place(&self) -> bool {
        self.sandbox.status == Status::Hibernated && self.origin.is_some()
    }
}

/// Gives the catalog's name for what a sandbox was made from, unless that is a built-in template.
pub fn source_of(sandbox: &Sandbox) -> Option<String> {
    if let Some(snapshot) = &sandbox.from_snapshot {
        return Some(snapshot.clone());
    }
    let digest = sandbox.template_digest.as_ref()?;
    Some(format!("{}@{digest}", sandbox.template))
}

/// Gives the variable that leads to a sandbox's database. It is not among its own, which its copies inherit.
pub fn database_variable(sandbox: &Sandbox) -> BTreeMap<String, String> {
    let url = sandbox.database.as_ref().map(|database| database.url.clone());
    url.into_iter().map(|url| (DATABASE_VARIABLE.to_owned(), url)).collect()
}
