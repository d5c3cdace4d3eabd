//! Mutual TLS. Hosts and control planes have an authority each, so no host can pass for a control plane.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use mayfly_types::tls::crypto;
use mayfly_util::lock;
use rustls::client::ResolvesClientCert;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, RootCertStore, ServerConfig, SignatureScheme};

/// The name in the certificate of every control plane.
pub const CONTROL_NAME: &str = "control.mayfly.internal";

/// Gives the name in the certificate of the host with this instance id.
pub fn name_of_host(instance: &str) -> String {
    format!("host-{instance}.mayfly.internal")
}

/// One side's certificate and key, for both directions. The certificate can be replaced while it is in use.
#[derive(Debug)]
pub struct Identity(Mutex<Arc<CertifiedKey>>);

impl Identity {
    /// Both are in DER, and the key is PKCS #8.
    pub fn new(certificate: Vec<u8>, key: Vec<u8>) -> Result<Arc<Self>> {
        let certified =
            CertifiedKey::from_der(vec![certificate.into()], PrivatePkcs8KeyDer::from(key).into(), &crypto())?;
        Ok(Arc::new(Self(Mutex::new(Arc::new(certified)))))
    }

    pub fn renew(&self, certificate: Vec<u8>) {
        let mut current = lock(&self.0);
        *current = Arc::new(CertifiedKey::new(vec![certificate.into()], current.key.clone()));
    }
}

impl ResolvesServerCert for Identity {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(lock(&self.0).clone())
    }
}

impl ResolvesClientCert for Identity {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        Some(lock(&self.0).clone())
    }

    fn has_certs(&self) -> bool {
        true
    }
}

fn roots(authority: &[u8]) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add(authority.to_vec().into())?;
    Ok(roots)
}

/// Which clients a listener lets finish their handshake.
#[derive(PartialEq)]
pub enum Clients {
    OnlyCertified,
    /// A host that is about to join has no certificate yet.
    AlsoStrangers,
}

/// `authority` is that of the other side.
pub fn server(identity: Arc<Identity>, authority: &[u8], clients: Clients) -> Result<Arc<ServerConfig>> {
    let mut verifier = WebPkiClientVerifier::builder_with_provider(roots(authority)?.into(), crypto());
    if clients == Clients::AlsoStrangers {
        verifier = verifier.allow_unauthenticated();
    }
    let builder = ServerConfig::builder_with_provider(crypto()).with_protocol_versions(&[&rustls::version::TLS13])?;
    Ok(Arc::new(builder.with_client_cert_verifier(verifier.build()?).with_cert_resolver(identity)))
}

/// `authority` is that of the other side.
pub fn client(identity: Option<Arc<Identity>>, authority: &[u8]) -> Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(crypto()).with_protocol_versions(&[&rustls::version::TLS13])?;
    let builder = builder.with_root_certificates(roots(authority)?);
    Ok(match identity {
        Some(identity) => builder.with_client_cert_resolver(identity),
        None => builder.with_no_client_auth(),
    })
}
