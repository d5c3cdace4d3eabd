//! [`Core`], the state of every route.

use std::sync::Arc;

use jiff::Timestamp;
use mayfly_interfaces::Interfaces;
use mayfly_preview::Previews;
use mayfly_templates::Templates;
use mayfly_tenancy::{Caller, Need, Tenancy};
use mayfly_types::{Code, KeyId, Result, SandboxId};
use mayfly_util::{Clock, KeyedMutex};

use crate::state::drafts::Drafts;
use crate::state::tokens::{Claim, Purpose, Tokens};

pub struct Core {
    /// Whatever runs the sandboxes.
    pub host: Interfaces,
    pub builds: Arc<Templates>,
    pub tenancy: Arc<Tenancy>,
    pub clock: Clock,
    pub previews: Previews,
    pub tokens: Tokens,
    pub drafts: Drafts,
    /// A volume's lock is held while a helper for it is started or destroyed.
    pub lock_per_volume: KeyedMutex,
}

impl Core {
    pub fn now(&self) -> Timestamp {
        (self.clock)()
    }

    /// Gives the caller as whom a token acts.
    pub async fn holder(&self, key: KeyId) -> Result<Caller> {
        let caller = self.tenancy.caller(key).await?;
        caller.require(Need::Use)?;
        Ok(caller)
    }

    /// Checks a token, and gives the caller as whom it acts. `name` says where the token was looked for.
    pub async fn bearer(&self, purpose: Purpose, subject: &str, name: &str, token: Option<&str>) -> Result<Caller> {
        let Some(key) = token.and_then(|token| self.tokens.verify(purpose, subject, token)) else {
            return Err(Code::Unauthorized.with(format!("{name} is missing, or is not for this")));
        };
        self.holder(key).await
    }

    /// Notes that a key has a sandbox's access token, so that the URLs which it signs are recognised.
    pub fn note_holder(&self, sandbox: &SandboxId, key: &KeyId) {
        self.tokens.note_holder(sandbox, key, |id| self.host.leases.creator(id).is_some());
    }

    /// Finds whose token signed a URL. A signed URL may not name its sandbox, and never names its key, so each token
    /// is tried.
    pub fn signer(&self, claim: &Claim<'_>, signature: &str, only: Option<&SandboxId>) -> Option<(SandboxId, KeyId)> {
        let mut holders = self.tokens.noted_holders(only);
        match only {
            Some(sandbox) => holders.extend(self.host.leases.creator(sandbox).map(|key| (sandbox.clone(), key))),
            None => {
                holders.extend(self.host.leases.creators().into_iter().map(|creator| (creator.sandbox, creator.key)))
            }
        }
        self.tokens.find_signer(claim, signature, holders)
    }
}
