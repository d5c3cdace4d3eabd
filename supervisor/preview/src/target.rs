//! What a preview shows.

use mayfly_interfaces::PreviewAccess;
use mayfly_types::{Org, Reference, Result, SandboxId};

/// What stands between a sandbox's name and its organization's. No sandbox's name has it.
const BEFORE_ORG: &str = "--";
const LONGEST_LABEL: usize = 63;

/// One port of one sandbox.
#[derive(Debug, Clone, PartialEq)]
pub struct Target {
    pub sandbox: SandboxId,
    pub port: u16,
}

impl Target {
    /// Gives a target that has `NAME`, or `NAME--ORG`, in the place of an id, unless that is too long for a host name.
    pub(crate) fn by_name(name: &str, org: &Org, port: u16) -> Option<Self> {
        let named = if org.operator { name.to_owned() } else { format!("{name}{BEFORE_ORG}{}", org.name) };
        let fits = format!("{port}-{named}").len() <= LONGEST_LABEL && !named.ends_with('-');
        fits.then(|| Self { sandbox: named.into(), port })
    }

    pub fn is_by_name(&self) -> bool {
        Reference::of_sandbox(self.sandbox.as_str()) == Reference::Name
    }

    /// Gives the sandbox's name, and its organization's unless that is the operator's. Gives `None` if it is by id.
    pub fn name_and_org(&self) -> Option<(&str, Option<&str>)> {
        let named = Some(self.sandbox.as_str()).filter(|_| self.is_by_name())?;
        Some(named.split_once(BEFORE_ORG).map_or((named, None), |(name, org)| (name, Some(org))))
    }

    /// Puts the sandbox's id in the place of its name. The start of an id is not enough, since that could be guessed.
    pub async fn resolve(self, sandboxes: &dyn PreviewAccess) -> Result<Self> {
        let Some((name, org)) = self.name_and_org() else { return Ok(self) };
        let sandbox = sandboxes.named(org.map(Into::into), name.into()).await?;
        Ok(Self { sandbox, ..self })
    }
}
