//! Tokens, each for one use of one thing: `KEY.SIGNATURE`.
//!
//! A token acts as the key that asked for it, and ends when that key does.

use std::collections::BTreeSet;
use std::sync::Mutex;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use mayfly_types::{KeyId, SandboxId};
use mayfly_util::lock;
use ring::{digest, hmac};

#[derive(Debug, Clone, Copy)]
pub enum Purpose {
    /// Commands, files and ports of a sandbox.
    Access,
    /// A sandbox's ports alone.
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
pub struct Claim {
    pub path: String,
    pub operation: &'static str,
    pub user: String,
    pub expiry: Option<i64>,
}

impl Claim {
    /// Gives the signature for each token. What comes before the token is hashed once.
    fn signatures(&self) -> impl Fn(&str) -> String + use<> {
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

    /// Notes who has an access token. Now and then it forgets the sandboxes for which `is_live` no longer holds.
    pub fn note_holder(&self, sandbox: &SandboxId, key: &KeyId, is_live: impl Fn(&SandboxId) -> bool) {
        let mut holders = lock(&self.holders);
        let is_new = holders.insert((sandbox.clone(), key.clone()));
        if is_new && holders.len().is_power_of_two() {
            holders.retain(|(id, _)| is_live(id));
        }
    }

    /// Lists who has been noted as having the token of one sandbox, or of any.
    pub fn noted_holders(&self, only: Option<&SandboxId>) -> Vec<(SandboxId, KeyId)> {
        let holders = lock(&self.holders);
        let Some(only) = only else { return holders.iter().cloned().collect() };
        let first = (only.clone(), KeyId::from(String::new()));
        holders.range(first..).take_while(|(id, _)| id == only).cloned().collect()
    }

    /// Finds the holder whose access token gives `signature`. Each comparison takes constant time.
    pub fn find_signer(
        &self,
        claim: &Claim,
        signature: &str,
        holders: Vec<(SandboxId, KeyId)>,
    ) -> Option<(SandboxId, KeyId)> {
        let given = hmac::sign(&self.key, signature.as_bytes());
        let sign = claim.signatures();
        holders.into_iter().find(|(id, key)| {
            let expected = sign(&self.issue(Purpose::Access, id.as_str(), key));
            hmac::verify(&self.key, expected.as_bytes(), given.as_ref()).is_ok()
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
