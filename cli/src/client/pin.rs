//! Trust by fingerprint: of the server's own certificate, or of an authority in the chain that it presents.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mayfly_types::tls::{crypto, fingerprint};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

#[derive(Debug, Default)]
pub struct Pin {
    wanted: String,
    /// What an appliance with this chain would show on its console.
    seen: OnceLock<String>,
    has_refused: AtomicBool,
}

/// An appliance's own authority has this in its name.
const APPLIANCE: &[u8] = b"Mayfly appliance ";

impl ServerCertVerifier for Pin {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let own_authority = chain.last().filter(|top| top.windows(APPLIANCE.len()).any(|part| part == APPLIANCE));
        let seen = self.seen.get_or_init(|| fingerprint(own_authority.unwrap_or(leaf)));
        if fingerprint(leaf) == self.wanted {
            return Ok(ServerCertVerified::assertion());
        }
        let Some(authority) = chain.iter().find(|certificate| fingerprint(certificate) == self.wanted) else {
            self.has_refused.store(true, Ordering::Relaxed);
            return Err(Error::General(format!("its fingerprint is {seen}, and not the pinned one")));
        };
        let mut roots = RootCertStore::empty();
        roots.add(authority.clone())?;
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), crypto()).build();
        verifier.map_err(|error| Error::General(error.to_string()))?.verify_server_cert(leaf, chain, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        rustls::crypto::verify_tls12_signature(message, leaf, signed, &crypto().signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        rustls::crypto::verify_tls13_signature(message, leaf, signed, &crypto().signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        crypto().signature_verification_algorithms.supported_schemes()
    }
}

impl Pin {
    /// Takes a fingerprint as the console spells it, or as OpenSSL does.
    pub fn parse(fingerprint: &str) -> Result<Arc<Self>> {
        let digits = fingerprint.trim().to_lowercase().trim_start_matches("sha256").replace([':', ' '], "");
        ensure!(
            hex::decode(&digits).is_ok_and(|bytes| bytes.len() == 32),
            "a fingerprint is `sha256:` and 64 hexadecimal digits"
        );
        Ok(Arc::new(Self { wanted: format!("sha256:{digits}"), ..Self::default() }))
    }

    /// Makes TLS settings that trust only this fingerprint.
    pub fn tls(self: Arc<Self>) -> Result<ClientConfig> {
        let client = ClientConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions()?;
        Ok(client.dangerous().with_custom_certificate_verifier(self).with_no_client_auth())
    }

    /// Tells whether a server has presented another certificate.
    pub fn has_refused(&self) -> bool {
        self.has_refused.load(Ordering::Relaxed)
    }
}

/// Gives the fingerprint that a server presents. The handshake is never finished.
pub async fn presented(url: &str) -> Result<String> {
    let pin = Arc::new(Pin::default());
    let http = reqwest::Client::builder()
        .timeout(Duration::from_secs(10))
        .tls_backend_preconfigured(pin.clone().tls()?)
        .build()?;
    let refusal = http.get(url).send().await.err().context("the handshake should have failed")?;
    pin.seen.get().cloned().ok_or(refusal.into())
}
