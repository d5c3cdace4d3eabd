//! Certificates, as the supervisor, the appliance and the CLI all read them.

use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use sha2::{Digest, Sha256};

use crate::base::error::{Error, Result};

#[expect(deprecated, reason = "it lacks post-quantum key exchange, and the other provider takes minutes to build")]
pub fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Sets the process's default provider, for the libraries that use it, unless one is set already.
pub fn install_crypto() {
    drop(Arc::unwrap_or_clone(crypto()).install_default());
}

/// Reads the certificates in `pem`, of which there must be at least one.
pub fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(found) if !found.is_empty() => Ok(found),
        _ => Err(Error::invalid("it holds no PEM certificate")),
    }
}

/// Fails unless the key is that of the chain's first certificate. Both are PEM.
pub fn certified_key(chain: &[u8], key: &[u8]) -> Result<CertifiedKey> {
    let chain = certificates(chain).map_err(|_| Error::invalid("the certificate is not in PEM"))?;
    let key =
        PrivateKeyDer::from_pem_slice(key).map_err(|_| Error::invalid("the key is not an unencrypted key in PEM"))?;
    CertifiedKey::from_der(chain, key, &crypto())
        .map_err(|error| Error::invalid(format!("the key does not suit the certificate: {error}")))
}

pub fn fingerprint(certificate: &CertificateDer<'_>) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(certificate)))
}
