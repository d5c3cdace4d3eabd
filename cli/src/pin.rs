//! Trust by fingerprint: of the server's own certificate, or of an authority in the chain that it presents.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mayfly_types::tls::{crypto, fingerprint};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

#[derive(Debug, Default)]
struct Pin {
    wanted: String,
    /// What an appliance with this chain would show on its console.
    seen: OnceLock<String>,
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

fn client(pin: Arc<Pin>) -> Result<ClientConfig> {
    let client = ClientConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions()?;
    Ok(client.dangerous().with_custom_certificate_verifier(pin).with_no_client_auth())
}

/// Takes the console's spelling, and OpenSSL's.
pub fn trusting(fingerprint: &str) -> Result<ClientConfig> {
    let digits = fingerprint.trim().to_lowercase().trim_start_matches("sha256").replace([':', ' '], "");
    ensure!(
        hex::decode(&digits).is_ok_and(|bytes| bytes.len() == 32),
        "a fingerprint is `sha256:` and 64 hexadecimal digits"
    );
    client(Arc::new(Pin { wanted: format!("sha256:{digits}"), ..Pin::default() }))
}

/// The fingerprint that a server presents. The handshake is never finished.
pub async fn presented(url: &str) -> Result<String> {
    let pin = Arc::new(Pin::default());
    let http = reqwest::Client::builder()
        .timeout(Duration::from_secs(10))
        .tls_backend_preconfigured(client(pin.clone())?)
        .build()?;
    let refusal = http.get(url).send().await.err().context("the handshake should have failed")?;
    pin.seen.get().cloned().ok_or(refusal.into())
}
