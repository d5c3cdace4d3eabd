//! Who made a request, and what they may do.

use std::collections::BTreeSet;
use std::sync::Arc;

use mayfly_types::{Code, Key, KeyId, Org, Person, Quota, Result, Role, SandboxId};

/// A valid key, its organization and its person.
#[derive(Debug, Clone, PartialEq)]
pub struct Caller {
    pub org: Org,
    /// Its role is no higher than its person's.
    pub key: Key,
    pub person: Option<Person>,
    /// The ids of what others share with a developer.
    pub shared: Arc<BTreeSet<String>>,
    /// This is set when the supervisor itself is the caller, on behalf of a database.
    pub managed: Option<Managed>,
}

/// The database on whose behalf the supervisor acts. Only such a caller reaches databases' volumes and backups.
#[derive(Debug, Clone, PartialEq)]
pub struct Managed {
    pub database: String,
    /// The quota of the database's owner.
    pub quota: Quota,
}

/// What a route asks of its caller.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Need {
    /// To describe sandboxes.
    Look,
    /// To run commands in a sandbox, reach its files, or destroy it.
    Use,
    /// To list and read records. A developer gets only their own.
    Review,
    /// To read the records that tell of everybody in the organization.
    Oversee,
    /// To create sandboxes and set their limits. A sandbox's own key cannot, so those limits bind whoever holds it.
    Manage,
    /// To change what belongs to the whole organization, such as its repositories.
    Maintain,
    /// To manage keys: any for an admin, and their own for a person.
    HoldKeys,
    /// To manage the organization's people, keys and settings.
    Administer,
    /// To read the host's health.
    Monitor,
    /// To change the host, or see across organizations.
    Operate,
}

impl Need {
    fn least_role(self) -> Role {
        match self {
            Self::Look | Self::Review | Self::Oversee | Self::Monitor => Role::ReadOnly,
            Self::Use | Self::Manage => Role::Developer,
            Self::Maintain => Role::Member,
            Self::HoldKeys | Self::Administer | Self::Operate => Role::Admin,
        }
    }
}

/// Gives what a person, or a key without one, may hold.
pub fn own_quota(org: &Org, person: Option<&Person>, is_developer: bool) -> Quota {
    let own = person.map(|person| person.quota).unwrap_or_default();
    let usual = if is_developer { org.developer_quota } else { Quota::default() };
    Quota {
        sandboxes: own.sandboxes.or(usual.sandboxes),
        memory_mb: own.memory_mb.or(usual.memory_mb),
        storage_mb: own.storage_mb.or(usual.storage_mb),
    }
}

impl Caller {
    pub fn new(org: Org, mut key: Key, person: Option<Person>) -> Self {
        if let Some(person) = &person {
            key.role = key.role.min(person.role);
        }
        Self { org, key, person, shared: Arc::default(), managed: None }
    }

    /// Refuses with `forbidden` unless the caller's key allows what is needed.
    pub fn require(&self, need: Need) -> Result<()> {
        if self.key.sandbox.is_some() && !matches!(need, Need::Look | Need::Use) {
            return Err(Code::Forbidden.with("this key can only use its own sandbox"));
        }
        if need == Need::HoldKeys && self.person.is_some() {
            return Ok(());
        }
        if self.key.role < need.least_role() {
            let whose = match need.least_role() {
                Role::ReadOnly => "any",
                Role::Developer => "a developer's, a member's or an admin's",
                Role::Member => "a member's or an admin's",
                Role::Admin => "an admin's",
            };
            return Err(Code::Forbidden.with(format!("this needs {whose} key")));
        }
        if matches!(need, Need::Oversee | Need::Monitor) && self.is_developer() {
            return Err(Code::Forbidden.with("this tells of other people's work, which a developer cannot see"));
        }
        if matches!(need, Need::Monitor | Need::Operate) && !self.org.operator {
            return Err(Code::Forbidden.with("this needs a key of the organization that operates the host"));
        }
        Ok(())
    }

    /// Whether the caller is held to their own things. A developer's read-only key is too.
    pub fn is_developer(&self) -> bool {
        self.key.role == Role::Developer || self.person.as_ref().is_some_and(|person| person.role == Role::Developer)
    }

    /// Gives the name that owns what this caller makes, unless a request names another owner.
    pub fn name(&self) -> String {
        let Key { id, name, .. } = &self.key;
        match &self.person {
            Some(person) => person.name.clone(),
            // Keys' names need not differ, and a developer's key must share its things with no other.
            None if self.is_developer() => format!("{:.24} ({id})", if name.is_empty() { "key" } else { name }),
            None if name.is_empty() => id.to_string(),
            None => name.clone(),
        }
    }

    /// Gives the id of the caller's person, or else of their key.
    pub fn identity(&self) -> &str {
        self.person.as_ref().map_or(self.key.id.as_str(), |person| &person.id)
    }

    /// Gives the id within which the caller's idempotency keys count.
    ///
    /// A sandbox's key, a person and a developer must not use up the organization's, nor get the replies that others were given.
    pub fn idempotency_namespace(&self) -> &str {
        match &self.key.sandbox {
            Some(sandbox) => sandbox.as_str(),
            None if self.is_developer() || self.person.is_some() => self.key.id.as_str(),
            None => self.org.id.as_str(),
        }
    }

    /// Whether a thing was made by this key, or belongs to this key's person.
    pub fn has_made(&self, made_by: &KeyId, owner: &str) -> bool {
        self.key.id == *made_by || self.person.as_ref().is_some_and(|person| person.name == owner)
    }

    /// Gives the caller as whom a developer's request is carried out, if what it makes is to be `owner`'s and for all.
    pub fn on_behalf_of(&self, owner: &str) -> Self {
        if !self.is_developer() {
            return self.clone();
        }
        let key = Key { name: owner.into(), role: Role::Member, person: None, ..self.key.clone() };
        Self::new(self.org.clone(), key, None)
    }

    /// Gives the one owner whose things the caller may list, if the caller is held to one.
    pub fn only_owner(&self) -> Option<String> {
        self.is_developer().then(|| self.name())
    }

    /// Whether the caller has an owner's rights over a thing of their own organization.
    pub fn may_own(&self, owner: &str) -> bool {
        !self.is_developer() || owner == self.name()
    }

    /// Whether a thing of the caller's own organization exists, as far as the caller can tell.
    pub fn may_use(&self, owner: &str, id: &str) -> bool {
        self.may_own(owner) || self.shared.contains(id)
    }

    /// Refuses unless the caller has an owner's rights over a thing, which `what` names.
    pub fn require_owner(&self, owner: &str, what: &str) -> Result<()> {
        if !self.may_own(owner) {
            return Err(Code::Forbidden.with(format!("{what:.200} belongs to {owner}")));
        }
        Ok(())
    }

    /// Refuses a request's `owner` by which a developer would put something on another's account.
    pub fn check_new_owner(&self, owner: Option<&str>) -> Result<()> {
        if owner.is_some_and(|owner| !self.may_own(owner)) {
            return Err(Code::Forbidden.with("a developer cannot name another `owner`: share it instead"));
        }
        Ok(())
    }

    /// Refuses a change of a thing's owner that is not the caller's to make. `what` names the thing.
    pub fn check_change_of_owner(&self, owner: &str, new_owner: Option<&str>, what: &str) -> Result<()> {
        if new_owner.is_some() {
            self.require_owner(owner, what)?;
        }
        self.check_new_owner(new_owner)
    }

    /// Gives what the caller may hold, within the organization's quota.
    pub fn own_quota(&self) -> Quota {
        match &self.managed {
            Some(managed) => managed.quota,
            None => own_quota(&self.org, self.person.as_ref(), self.is_developer()),
        }
    }

    /// Whether a sandbox of the caller's own organization exists, as far as the caller can tell.
    pub fn sees(&self, sandbox: &SandboxId, owner: &str) -> bool {
        self.key.sandbox.as_ref().is_none_or(|own| own == sandbox) && self.may_use(owner, sandbox.as_str())
    }
}
