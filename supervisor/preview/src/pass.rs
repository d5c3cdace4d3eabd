//! A pass to one preview, as a link and then a cookie carry it: `KEY.EXPIRY.SIGNATURE`.

use jiff::Timestamp;
use mayfly_types::KeyId;
use ring::hmac;

use crate::target::Target;

#[derive(Debug, PartialEq)]
pub struct Pass {
    /// The key that asked for it.
    pub key: KeyId,
    pub expires_at: Timestamp,
}

pub struct Signer(hmac::Key);

fn signed(Target { sandbox, port }: &Target, claims: &str) -> String {
    format!("{port}-{sandbox} {claims}")
}

impl Signer {
    pub fn new(key: [u8; 32]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, &key))
    }

    pub fn sign(&self, target: &Target, Pass { key, expires_at }: &Pass) -> String {
        let claims = format!("{key}.{}", expires_at.as_millisecond());
        format!("{claims}.{}", hex::encode(hmac::sign(&self.0, signed(target, &claims).as_bytes())))
    }

    pub fn verify(&self, target: &Target, text: &str) -> Option<Pass> {
        let (claims, signature) = text.rsplit_once('.')?;
        hmac::verify(&self.0, signed(target, claims).as_bytes(), &hex::decode(signature).ok()?).ok()?;
        let (key, expiry) = claims.split_once('.')?;
        Some(Pass { key: key.to_owned().into(), expires_at: Timestamp::from_millisecond(expiry.parse().ok()?).ok()? })
    }
}

#[cfg(test)]
mod tests {
    use mayfly_types::SandboxId;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_pass_opens_its_own_preview_and_cannot_be_changed(port: u16, other: u16, at: prop::sample::Index, byte in 33..127u8) {
            let signer = Signer::new([1; 32]);
            let target = Target { sandbox: SandboxId::generate(), port };
            let pass = Pass { key: KeyId::generate(), expires_at: Timestamp::UNIX_EPOCH };
            let text = signer.sign(&target, &pass);
            prop_assert_eq!(signer.verify(&Target { port: other, ..target.clone() }, &text).is_some(), other == port);
            prop_assert_eq!(signer.verify(&Target { sandbox: SandboxId::generate(), port }, &text), None);
            prop_assert_eq!(Signer::new([2; 32]).verify(&target, &text), None);

            let mut changed = text.clone().into_bytes();
            *at.get_mut(&mut changed) = byte;
            prop_assert!(signer.verify(&target, str::from_utf8(&changed).unwrap()).is_none_or(|found| found == pass));
            prop_assert_eq!(signer.verify(&target, &text), Some(pass));
        }
    }
}
