//! The fleet's two certificate authorities, and the key that its hosts sign links with.

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use mayfly_fleet::transport::tls::{CONTROL_NAME, Identity, name_of_host};
use mayfly_types::{Error, Result, random_bytes};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, PKCS_ECDSA_P256_SHA256, PublicKeyData,
    SignatureAlgorithm,
};
use serde::{Deserialize, Serialize};

/// How long a host's certificate is good. A host asks for a new one twice a day.
const HOST_LIFE: SignedDuration = SignedDuration::from_hours(90 * 24);

#[derive(Serialize, Deserialize)]
pub struct Authority {
    name: String,
    key: Vec<u8>,
    pub certificate: Vec<u8>,
}

impl Authority {
    fn parameters(name: &str) -> CertificateParams {
        let mut parameters = CertificateParams::default();
        parameters.distinguished_name.push(DnType::CommonName, name);
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters
    }

    fn generate(name: &str) -> Result<Self, rcgen::Error> {
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let certificate = Self::parameters(name).self_signed(&key)?.der().to_vec();
        Ok(Self { name: name.into(), key: key.serialize_der(), certificate })
    }

    fn sign(&self, subject: &CertificateParams, key: &impl PublicKeyData) -> Result<Vec<u8>, rcgen::Error> {
        let issuer = Issuer::new(Self::parameters(&self.name), KeyPair::try_from(&*self.key)?);
        Ok(subject.signed_by(key, &issuer)?.der().to_vec())
    }
}

/// A host's public key, as a point on P-256.
pub struct HostKey<'a>(pub &'a [u8]);

impl<'a> HostKey<'a> {
    /// The length of an uncompressed point.
    pub const BYTES: usize = 65;

    /// Takes the point from the end of a certificate's `SubjectPublicKeyInfo`.
    pub fn within(key_info: &'a [u8]) -> Self {
        Self(&key_info[key_info.len().saturating_sub(Self::BYTES)..])
    }
}

impl PublicKeyData for HostKey<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &PKCS_ECDSA_P256_SHA256
    }
}

/// These are made once for a fleet, and kept in PostgreSQL under the master key.
#[derive(Serialize, Deserialize)]
pub struct Secrets {
    pub of_control_planes: Authority,
    pub of_hosts: Authority,
    pub signing_key: [u8; 32],
}

impl Secrets {
    pub fn generate() -> Result<Self> {
        Ok(Self {
            of_control_planes: Authority::generate("Mayfly control planes").map_err(Error::internal)?,
            of_hosts: Authority::generate("Mayfly hosts").map_err(Error::internal)?,
            signing_key: random_bytes(),
        })
    }

    /// Makes a key and a certificate for this process, which never leave its memory.
    pub fn control_identity(&self) -> anyhow::Result<std::sync::Arc<Identity>> {
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let certificate = self.of_control_planes.sign(&CertificateParams::new([CONTROL_NAME.to_owned()])?, &key)?;
        Identity::new(certificate, key.serialize_der())
    }

    pub fn certify_host(&self, id: &str, key: &HostKey<'_>, now: Timestamp) -> Result<Vec<u8>> {
        let mut subject = CertificateParams::new([name_of_host(id)]).map_err(Error::internal)?;
        let last_day = TimeZone::UTC.to_datetime(now + HOST_LIFE).date();
        subject.not_after = rcgen::date_time_ymd(last_day.year().into(), last_day.month() as u8, last_day.day() as u8);
        self.of_hosts.sign(&subject, key).map_err(Error::internal)
    }
}
