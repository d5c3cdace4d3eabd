//! Ed25519 signatures, as `openssl pkeyutl -sign -rawin` makes them, against the keys in the image.

use anyhow::{Context, Result, ensure};
use ring::signature::{ED25519, UnparsedPublicKey};
use rustls::pki_types::SubjectPublicKeyInfoDer;
use rustls::pki_types::pem::PemObject;

/// Each file holds one or more public keys, in PEM.
pub const UPDATE_KEYS: &str = "/usr/lib/mayfly/keys/update.pub";
pub const CONFIG_KEYS: &str = "/usr/lib/mayfly/keys/config.pub";

pub fn verify(keys: &str, message: &[u8], signature: &[u8]) -> Result<()> {
    let keys: Vec<_> = SubjectPublicKeyInfoDer::pem_file_iter(keys)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read {keys}"))?;
    let is_signer = |key: &SubjectPublicKeyInfoDer<'_>| {
        key.last_chunk::<32>()
            .is_some_and(|key| UnparsedPublicKey::new(&ED25519, key).verify(message, signature).is_ok())
    };
    ensure!(keys.iter().any(is_signer), "its signature is not by a key in this image, or it has been changed since");
    Ok(())
}
