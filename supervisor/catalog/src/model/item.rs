//! An item: one snapshot, hibernated sandbox, volume or version of a template.

use jiff::Timestamp;
use mayfly_chunks::Digest;
use mayfly_ledger::vault::Sealed;
use mayfly_tenancy::Caller;
use mayfly_types::platform::Platform;
use mayfly_types::{
    ByteCount, Code, Error, Keep, KeyId, Location, Mib, Org, OrgId, Result, Sandbox, SandboxId, Snapshot, Template,
    check_volume_name, limits, new_id, wire_name,
};
use serde::{Deserialize, Serialize};

use crate::model::blueprint::{Blueprint, Retirement};
use crate::model::contents::Contents;
use crate::model::term::{Rule, Term};

/// How long a version of a template is kept unused once another has replaced it.
const REPLACED_SECONDS: u64 = 7 * 24 * 3600;
/// A replaced prebuild is kept for less, since each push replaces one.
const REPLACED_PREBUILD_SECONDS: u64 = 24 * 3600;

/// What the name of a loan begins with.
pub(crate) const LOAN_PREFIX: &str = "loan";

/// The names of the volumes that hold the layer caches of builds begin with this.
pub const BUILD_CACHE_PREFIX: &str = "mayfly-build-cache";
/// The layer cache of a directory's prebuild is a volume with this name, followed by the prebuild's.
pub const PRIVATE_CACHE_PREFIX: &str = "mayfly-private-cache.";

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Class {
    Snapshot,
    Hibernated,
    Volume,
    Template,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Making,
    Ready,
    Deleting,
}

/// What a volume has that a saved guest does not.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Space {
    pub size_mb: Mib,
    /// What its filesystem is known to have been grown to.
    pub formatted_mb: Mib,
    /// How many times a machine has opened it for writing.
    pub writes: u64,
    pub attached_at: Option<Timestamp>,
    /// This is set while it may move to another host of a fleet. Nothing can attach or change it meanwhile.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub frozen: Option<Frozen>,
}

/// A volume's contents, as they go through a fleet's bucket.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Frozen {
    /// What the bucket knows them by: the volume's id, a dot, and a part that is new at each freeze.
    pub name: String,
    pub file: Digest,
}

/// Where a saved guest's chunks are while they are not on this host: in its own pack, or on loan from a fleet's bucket.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Remote {
    /// The pack's URL, or the loan's name.
    pub url: String,
    pub bytes: ByteCount,
    /// The pack's key. A release destroys that first, so the pack is unreadable even if the bucket is down.
    /// A loan has none.
    pub key: Option<Sealed>,
    /// Whether the pack has an index, by which single chunks can be fetched.
    #[serde(default)]
    pub is_indexed: bool,
}

/// The column `kept.record`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Item {
    pub id: String,
    pub org: OrgId,
    pub class: Class,
    /// What users call it: a snapshot's id, a hibernated sandbox's id, a volume's name, a template's version.
    pub name: String,
    /// The name that a user gave a snapshot. Several snapshots may have the same.
    pub label: Option<String>,
    pub source: Option<SandboxId>,
    pub state: State,
    pub owner: String,
    pub key: KeyId,
    pub created_at: Timestamp,
    pub used_at: Timestamp,
    pub(crate) term: Term,
    pub added: ByteCount,
    /// What it holds on the host, or held before it left. The quota counts this.
    pub held: ByteCount,
    pub contents: Option<Contents>,
    pub(crate) blueprint: Option<Blueprint>,
    /// A snapshot's `Environment`, under a key of its own.
    pub(crate) environment: Option<Sealed>,
    pub(crate) remote: Option<Remote>,
    pub(crate) space: Space,
    /// The managed database whose volume or backup it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub database: Option<String>,
    /// Whether it is only a cache of an item that another host of the fleet owns. Nobody is billed for it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_copy: bool,
}

/// A quota's `storage_mb`, and how much of it running sandboxes have.
#[derive(Debug, Clone, Copy)]
pub struct StorageQuota {
    pub limit: Option<Mib>,
    pub running: Mib,
}

/// The quotas that an organization and one owner in it have.
#[derive(Debug, Clone)]
pub struct Allowance {
    pub of_org: StorageQuota,
    pub owner: String,
    pub of_owner: StorageQuota,
}

impl Remote {
    /// Describes a new loan of chunks that take this much room.
    pub fn loan(bytes: ByteCount) -> Self {
        Self { url: new_id(LOAN_PREFIX), bytes, key: None, is_indexed: true }
    }

    pub fn is_loan(&self) -> bool {
        self.key.is_none()
    }
}

impl Space {
    /// A volume may have grown between the reading of its record and the copying of its file.
    pub fn cover(&mut self, file: &std::fs::Metadata) {
        self.size_mb = self.size_mb.max(Mib(file.len().div_ceil(1 << 20)));
    }
}

impl Item {
    /// Makes an item that never expires, and whose name is its id.
    pub(crate) fn new(class: Class, org: &OrgId, key: &KeyId, owner: String, now: Timestamp) -> Self {
        let id = new_id(match class {
            Class::Snapshot => "snap",
            Class::Hibernated => "sleep",
            Class::Volume => "vol",
            Class::Template => "tpl",
        });
        Self {
            name: id.clone(),
            id,
            org: org.clone(),
            class,
            label: None,
            source: None,
            state: State::Ready,
            owner,
            key: key.clone(),
            created_at: now,
            used_at: now,
            term: Term::new(Rule::Never, Some(now)),
            added: ByteCount(0),
            held: ByteCount(0),
            contents: None,
            blueprint: None,
            environment: None,
            remote: None,
            space: Space::default(),
            database: None,
            is_copy: false,
        }
    }

    /// Gives the word by which users know what it is.
    pub fn kind(&self) -> String {
        match (&self.database, self.class) {
            (None, class) => wire_name(&class),
            (Some(_), Class::Volume) => "database".into(),
            (Some(_), _) => "backup".into(),
        }
    }

    pub(crate) fn keep(&mut self, keep: Keep) {
        if let Some(owner) = keep.owner {
            self.owner = owner;
        }
        if let Some(expires_at) = keep.expires_at {
            self.term.rule = Rule::at(expires_at);
            if let Some(blueprint) = &mut self.blueprint {
                blueprint.retirement = Retirement::Spares;
            }
        }
    }

    pub fn expires_at(&self) -> Option<Timestamp> {
        self.term.expires_at()
    }

    /// Gives how long it will be kept once it is no longer wanted, if that time has not begun to run.
    pub fn seconds_not_yet_running(&self) -> Option<u64> {
        match self.term.rule {
            Rule::After(seconds) if self.term.since.is_none() => Some(seconds),
            _ => None,
        }
    }

    /// Gives what it occupies, on the host or in the bucket.
    pub fn billed(&self) -> ByteCount {
        self.remote.as_ref().map_or(self.held, |remote| remote.bytes)
    }

    pub fn volume_size(&self) -> Mib {
        self.space.size_mb
    }

    pub fn remote_url(&self) -> Option<String> {
        self.remote.as_ref().map(|remote| remote.url.clone())
    }

    /// Gives the saved guest of a snapshot or a hibernated sandbox.
    pub fn saved(&self) -> Result<&Contents, Error> {
        self.contents.as_ref().ok_or_else(|| Error::internal(format!("{} holds no saved guest", self.name)))
    }

    /// Tells whether it holds somebody's uncommitted work: it is a prebuild of a directory, or the layer cache of one.
    pub fn is_private(&self) -> bool {
        match &self.blueprint {
            Some(blueprint) => blueprint.settings.workspace.as_ref().is_some_and(|one| one.directory.is_some()),
            None => self.class == Class::Volume && self.name.starts_with(PRIVATE_CACHE_PREFIX),
        }
    }

    /// Tells whether a caller of its organization may know of it. A template is there for all.
    ///
    /// The parts of a database are reached only through that database.
    pub fn is_visible_to(&self, caller: &Caller) -> bool {
        if self.database.is_some() {
            return caller.managed.is_some();
        }
        self.class == Class::Template || caller.may_use(&self.owner, self.holder())
    }

    /// Gives the item back, unless to this caller of its organization it is no different from none.
    pub fn seen_by(self, caller: &Caller) -> Result<Self> {
        if self.is_visible_to(caller) { Ok(self) } else { Err(not_found(self.class, &self.name)) }
    }

    /// Refuses somebody else's uncommitted work.
    pub fn require_open_to(&self, caller: &Caller) -> Result<()> {
        if !self.is_private() || caller.has_made(&self.key, &self.owner) {
            return Ok(());
        }
        Err(Code::Forbidden
            .with(format!("{} holds files from {}'s directory, and is for that key alone", self.name, self.owner)))
    }

    /// Lists the files that it needs in the store.
    pub(crate) fn files(&self) -> Vec<Digest> {
        self.contents.iter().flat_map(Contents::files).chain(self.blueprint.iter().flat_map(Blueprint::files)).collect()
    }

    /// Gives the name under which the ledger holds its resources.
    pub(crate) fn holder(&self) -> &str {
        if self.class == Class::Hibernated { &self.name } else { &self.id }
    }
}

// Snapshots and hibernated sandboxes.
impl Item {
    /// Makes a snapshot of a live sandbox. The snapshot's time begins to run only when that sandbox ends.
    pub fn snapshot(caller: &Caller, source: SandboxId, keep: Keep, now: Timestamp) -> Self {
        let mut item = Self::new(Class::Snapshot, &caller.org.id, &caller.key.id, caller.name(), now);
        item.term.rule = Rule::after(caller.org.retention.snapshot_seconds);
        item.term.since = None;
        item.keep(keep);
        Self { source: Some(source), ..item }
    }

    pub fn hibernated(org: &OrgId, key: &KeyId, sandbox: &Sandbox, now: Timestamp) -> Self {
        let mut item = Self::new(Class::Hibernated, org, key, sandbox.owner.clone(), now);
        item.term.rule = Rule::after(sandbox.keep_hibernated_seconds);
        Self { name: sandbox.id.to_string(), source: Some(sandbox.id.clone()), ..item }
    }

    /// Gives the item a saved guest, whose files added `added` to the store.
    pub fn with(self, contents: Contents, added: ByteCount) -> Self {
        Self { contents: Some(contents), added, held: added, ..self }
    }

    /// Describes a snapshot, and says whether it could resume on the platform `here`.
    pub fn describe_snapshot(&self, here: &Platform) -> Result<Snapshot, Error> {
        let contents = self.saved()?;
        Ok(Snapshot {
            id: self.id.clone(),
            name: self.label.clone(),
            sandbox_id: self.source.clone().unwrap_or(String::new().into()),
            template: contents.template.clone(),
            shape: contents.shape,
            size_bytes: self.added,
            held_bytes: self.billed(),
            created_at: self.created_at,
            last_used_at: self.used_at,
            owner: self.owner.clone(),
            expires_at: self.expires_at(),
            location: if self.remote.is_some() { Location::Remote } else { Location::Local },
            pause_ms: contents.pause_ms,
            synced: contents.synced,
            volumes: contents.mounts(),
            cannot_resume: contents.platform.obstacle(here),
            survives_host_loss: None,
        })
    }
}

// Volumes.
impl Item {
    pub fn is_frozen(&self) -> bool {
        self.space.frozen.is_some()
    }

    pub(crate) fn require_not_frozen(&self) -> Result<()> {
        if self.is_frozen() {
            return Err(Code::NotReady.with(format!("volume {:?} is moving to another host", self.name)));
        }
        Ok(())
    }

    pub(crate) fn volume(
        caller: &Caller,
        org: &Org,
        name: String,
        size_mb: Mib,
        keep: Keep,
        now: Timestamp,
    ) -> Result<Self> {
        check_volume_name("name", &name)?;
        limits::within("size_mb", size_mb.0, limits::VOLUME_MB)?;
        caller.check_new_owner(keep.owner.as_deref())?;
        keep.validate(now)?;
        let mut item = Self::new(Class::Volume, &org.id, &caller.key.id, caller.name(), now);
        item.term.rule = Rule::after(org.retention.volume_seconds);
        item.keep(keep);
        Ok(Self { name, state: State::Making, space: Space { size_mb, ..Space::default() }, ..item })
    }
}

// Templates.
impl Item {
    pub fn template(caller: &Caller, blueprint: Blueprint, added: ByteCount, now: Timestamp) -> Self {
        let item = Self::new(Class::Template, &caller.org.id, &caller.key.id, caller.name(), now);
        Self { name: blueprint.version(), blueprint: Some(blueprint), added, held: added, ..item }
    }

    pub fn built(&self) -> Result<&Blueprint, Error> {
        self.blueprint.as_ref().ok_or_else(|| Error::internal(format!("{} is no template", self.name)))
    }

    pub(crate) fn built_mut(&mut self) -> Result<&mut Blueprint, Error> {
        self.blueprint.as_mut().ok_or_else(|| Error::internal(format!("{} is no template", self.name)))
    }

    pub fn describe_template(&self) -> Result<Template, Error> {
        let blueprint = self.built()?;
        Ok(Template {
            name: blueprint.name.clone(),
            aliases: Vec::new(),
            digest: format!("sha256:{}", blueprint.digest()),
            tags: blueprint.tags.clone(),
            owner: self.owner.clone(),
            expires_at: self.expires_at(),
            defaults: blueprint.settings.shape,
            run_as: blueprint.settings.run_as.clone(),
            is_global: false,
            size_bytes: self.held,
            created_at: Some(self.created_at),
            last_used_at: Some(self.used_at),
            image_config: blueprint.settings.image_config.clone(),
        })
    }

    /// Shortens the time of a version that has been replaced, unless a tag names it.
    pub(crate) fn retire_version(&mut self, now: Timestamp) {
        let Some(blueprint) = &mut self.blueprint else { return };
        if blueprint.retirement != Retirement::Shortens || !blueprint.tags.is_empty() {
            return;
        }
        let grace = if blueprint.settings.workspace.is_some() { REPLACED_PREBUILD_SECONDS } else { REPLACED_SECONDS };
        if !matches!(self.term.rule, Rule::After(seconds) if seconds <= grace) {
            blueprint.retirement = Retirement::Shortened(self.term.rule);
            self.term.rule = Rule::After(grace);
            self.term.since = Some(now);
        }
    }

    pub(crate) fn reinstate_version(&mut self) {
        if let Some(Blueprint { retirement, .. }) = &mut self.blueprint
            && let Retirement::Shortened(rule) = *retirement
        {
            self.term.rule = rule;
            *retirement = Retirement::Shortens;
        }
    }
}

pub(crate) fn not_found(class: Class, name: &str) -> Error {
    Code::NotFound.with(format!("there is no {} {:?}", wire_name(&class), format!("{name:.128}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    const RELEASED_VOLUME: &str = r#"{"id":"vol_1","org":"org_1","class":"volume","name":"data","label":null,"source":null,"state":"ready","owner":"admin","key":"key_1","created_at":"2026-01-02T03:04:05Z","used_at":"2026-01-02T03:04:05Z","term":{"rule":{"after":60},"since":"2026-01-02T03:04:05Z","warned_of":null},"added":0,"held":0,"contents":null,"blueprint":null,"environment":null,"remote":null,"space":{"size_mb":64,"formatted_mb":64,"writes":1,"attached_at":null}}"#;

    fn template(rule: Rule) -> Item {
        let mut item: Item = serde_json::from_str(RELEASED_VOLUME).unwrap();
        item.term.rule = rule;
        item.blueprint = Some(Blueprint {
            name: "app".into(),
            inputs: Digest::of(b"inputs"),
            parents: Default::default(),
            image: None,
            root: Digest::of(b"root"),
            disk: None,
            settings: Default::default(),
            warnings: Vec::new(),
            built_at: item.created_at,
            retirement: Retirement::Shortens,
            bakes: Vec::new(),
            tags: Default::default(),
            is_only_tagged: false,
        });
        item
    }

    #[test]
    fn an_item_is_stored_as_the_first_release_stored_it() {
        let item: Item = serde_json::from_str(RELEASED_VOLUME).unwrap();
        assert_eq!(serde_json::to_string(&item).unwrap(), RELEASED_VOLUME);
        assert_eq!(item.expires_at(), Some("2026-01-02T03:05:05Z".parse().unwrap()));
    }

    #[test]
    fn a_replaced_version_gets_its_time_back_when_it_is_current_again() {
        let mut item = template(Rule::Never);
        item.retire_version(item.created_at);
        assert_eq!(item.term.rule, Rule::After(REPLACED_SECONDS));
        item.reinstate_version();
        assert_eq!(item.term.rule, Rule::Never);
    }

    #[test]
    fn replacing_a_version_neither_lengthens_its_time_nor_overrides_a_chosen_expiry() {
        let mut brief = template(Rule::After(60));
        brief.retire_version(brief.created_at);
        assert_eq!(brief.term.rule, Rule::After(60));

        let mut chosen = template(Rule::After(60));
        chosen.keep(Keep { owner: None, expires_at: Some(None) });
        chosen.retire_version(chosen.created_at);
        assert_eq!(chosen.term.rule, Rule::Never);
    }
}
