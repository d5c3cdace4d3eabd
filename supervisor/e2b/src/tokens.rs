//! Tokens, each for one use of one thing: `KEY.SIGNATURE`. One acts as the key that asked for it, and ends with that.

use std::collections::BTreeSet;
use std::sync::Mutex;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use mayfly_tenancy::{Caller, Need};
use mayfly_types::{Code, KeyId, Result, SandboxId};
use mayfly_util::lock;
use ring::{digest, hmac};

use crate::Core;

#[derive(Debug, Clone, Copy)]
pub enum Purpose {
    /// Commands, files and ports of a sandbox.
    Access,
    /// Its ports alone.
    Traffic,
    Volume,
    /// One file for a build.
    Upload,
}

pub struct Tokens {
    key: hmac::Key,
    /// Who has an access token. Those who made a sandbox need not be here.
    holders: Mutex<BTreeSet<(SandboxId, KeyId)>>,
}

/// What a signed URL says of itself.
pub struct Claim<'a> {
    pub path: &'a str,
    pub operation: &'a str,
    pub user: &'a str,
    pub expiry: Option<i64>,
}

impl Claim<'_> {
    /// Gives the signature for each token. What comes before the token is hashed once.
    fn signatures(&self) -> impl Fn(&str) -> String {
        let Self { path, operation, user, expiry } = self;
        let expiry = expiry.map(|expiry| format!(":{expiry}")).unwrap_or_default();
        let mut start = digest::Context::new(&digest::SHA256);
        start.update(format!("{path}:{operation}:{user}:").as_bytes());
        move |token| {
            let mut hash = start.clone();
            hash.update(format!("{token}{expiry}").as_bytes());
            format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(hash.finish()))
        }
    }
}

impl Tokens {
    pub fn new(key: [u8; 32]) -> Self {
        Self { key: hmac::Key::new(hmac::HMAC_SHA256, &key), holders: Mutex::default() }
    }

    fn signed(purpose: Purpose, subject: &str, key: &str) -> String {
        let purpose = match purpose {
            Purpose::Access => "access",
            Purpose::Traffic => "traffic",
            Purpose::Volume => "volume",
            Purpose::Upload => "upload",
        };
        serde_json::json!([purpose, subject, key]).to_string()
    }

    pub fn issue(&self, purpose: Purpose, subject: &str, key: &KeyId) -> String {
        let signature = hmac::sign(&self.key, Self::signed(purpose, subject, key.as_str()).as_bytes());
        format!("{key}.{}", hex::encode(signature))
    }

    pub fn verify(&self, purpose: Purpose, subject: &str, token: &str) -> Option<KeyId> {
        let (key, signature) = token.split_once('.')?;
        hmac::verify(&self.key, Self::signed(purpose, subject, key).as_bytes(), &hex::decode(signature).ok()?).ok()?;
        Some(key.to_owned().into())
    }
}

impl Core {
    pub async fn holder(&self, key: KeyId) -> Result<Caller> {
        let caller = self.tenancy.caller(key).await?;
        caller.require(Need::Use).map(|()| caller)
    }

    /// `name` is where the token was looked for.
    pub async fn bearer(&self, purpose: Purpose, subject: &str, name: &str, token: Option<&str>) -> Result<Caller> {
        let key = token.and_then(|token| self.tokens.verify(purpose, subject, token));
        self.holder(key.ok_or_else(|| Code::Unauthorized.with(format!("{name} is missing, or is not for this")))?).await
    }

    /// So that URLs which this key's token signs are recognised.
    pub fn note_holder(&self, sandbox: &SandboxId, key: &KeyId) {
        let mut holders = lock(&self.tokens.holders);
        if holders.insert((sandbox.clone(), key.clone())) && holders.len().is_power_of_two() {
            holders.retain(|(id, _)| self.sandboxes.creator(id).is_some());
        }
    }

    /// Who may have a token: of one sandbox, or of any.
    fn token_holders(&self, only: Option<&SandboxId>) -> Vec<(SandboxId, KeyId)> {
        let noted = lock(&self.tokens.holders);
        let Some(only) = only else { return noted.iter().cloned().chain(self.sandboxes.creators()).collect() };
        let of_one = noted.range((only.clone(), KeyId::from(String::new()))..).take_while(|(id, _)| id == only);
        of_one.cloned().chain(self.sandboxes.creator(only).map(|key| (only.clone(), key))).collect()
    }

    /// A signed URL may not name its sandbox, and never names its key, so each token is tried.
    pub fn signer(&self, claim: &Claim<'_>, signature: &str, only: Option<&SandboxId>) -> Option<(SandboxId, KeyId)> {
        let given = hmac::sign(&self.tokens.key, signature.as_bytes());
        let sign = claim.signatures();
        self.token_holders(only).into_iter().find(|(id, key)| {
            let expected = sign(&self.tokens.issue(Purpose::Access, id.as_str(), key));
            hmac::verify(&self.tokens.key, expected.as_bytes(), given.as_ref()).is_ok()
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_token_is_good_for_one_use_of_one_thing(subject in ".{0,8}", other in ".{0,8}") {
            let tokens = Tokens::new([1; 32]);
            let key = KeyId::generate();
            let token = tokens.issue(Purpose::Access, &subject, &key);
            prop_assert_eq!(tokens.verify(Purpose::Access, &other, &token).is_some(), subject == other);
            prop_assert_eq!(tokens.verify(Purpose::Access, &subject, &token), Some(key.clone()));
            prop_assert!(tokens.verify(Purpose::Traffic, &subject, &token).is_none());
            prop_assert!(Tokens::new([2; 32]).verify(Purpose::Access, &subject, &token).is_none());
            let stolen = token.replace(key.as_str(), KeyId::generate().as_str());
            prop_assert!(tokens.verify(Purpose::Access, &subject, &stolen).is_none());
        }
    }
}
