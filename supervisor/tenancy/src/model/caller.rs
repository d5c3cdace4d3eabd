//! Who made a request, and what they may do.

use mayfly_types::{Code, Key, Org, Result, Role, SandboxId};

/// A valid key, and its organization.
#[derive(Debug, Clone, PartialEq)]
pub struct Caller {
    pub org: Org,
    pub key: Key,
}

/// What a route asks of its caller.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Need {
    /// To describe sandboxes.
    Look,
    /// To run commands in a sandbox, reach its files, or destroy it.
    Use,
    /// To read the whole organization's records.
    Review,
    /// To create sandboxes and set their limits. A sandbox's own key cannot, so those limits bind whoever holds it.
    Manage,
    /// To manage the organization's keys and settings.
    Administer,
    /// To read the host's health.
    Monitor,
    /// To change the host, or see across organizations.
    Operate,
}

impl Need {
    fn least_role(self) -> Role {
        match self {
            Self::Look | Self::Review | Self::Monitor => Role::ReadOnly,
            Self::Use | Self::Manage => Role::Member,
            Self::Administer | Self::Operate => Role::Admin,
        }
    }
}

impl Caller {
    /// Refuses with `forbidden` unless the caller's key allows what is needed.
    pub fn require(&self, need: Need) -> Result<()> {
        if self.key.sandbox.is_some() && !matches!(need, Need::Look | Need::Use) {
            return Err(Code::Forbidden.with("this key can only use its own sandbox"));
        }
        if self.key.role < need.least_role() {
            let whose = match need.least_role() {
                Role::ReadOnly => "any",
                Role::Member => "a member's or an admin's",
                Role::Admin => "an admin's",
            };
            return Err(Code::Forbidden.with(format!("this needs {whose} key")));
        }
        if matches!(need, Need::Monitor | Need::Operate) && !self.org.operator {
            return Err(Code::Forbidden.with("this needs a key of the organization that operates the host"));
        }
        Ok(())
    }

    /// Gives the name that owns what this caller makes, unless a request names another owner.
    pub fn name(&self) -> String {
        if self.key.name.is_empty() { self.key.id.to_string() } else { self.key.name.clone() }
    }

    /// Whether a sandbox of its own organization exists, as far as this caller can tell.
    pub fn sees(&self, sandbox: &SandboxId) -> bool {
        self.key.sandbox.as_ref().is_none_or(|own| own == sandbox)
    }
}
