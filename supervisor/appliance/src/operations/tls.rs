//! The API's certificate: the operator's, or one from the appliance's own authority for its present names and addresses.

use std::time::Duration;

use anyhow::{Context, Result};
use jiff::civil::{Date, date};
use jiff::tz::Offset;
use jiff::{Timestamp, ToSpan};
use mayfly_types::tls::{certificates, fingerprint};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use sha2::{Digest, Sha256};

use crate::config::network;
use crate::config::settings::Settings;
use crate::disk::data;
use crate::operations::status;
use crate::system::{files, state};

/// The chain and its key, in one file so that they change together. The supervisor notices by itself.
pub const SERVER: &str = "/run/mayfly/server.pem";
/// The key, then the certificate.
const AUTHORITY: &str = "authority.pem";
const CERTIFICATE: &str = "-----BEGIN CERTIFICATE-----";
/// A certificate's dates when the clock may be wrong by any amount.
const ALWAYS: [Date; 2] = [date(2000, 1, 1), date(2099, 12, 31)];

/// All that the certificate depends on.
#[derive(PartialEq)]
enum Wanted {
    Given { chain: String, key: String },
    Issued { names: Vec<String>, valid: [Date; 2] },
}

fn wanted() -> Result<Wanted> {
    let config = Settings::current()?.config;
    let of_fleet = config.control_settings()?.and_then(|control| control.preview_suffix);
    let previews = config.supervisor_settings()?.preview_suffix.into_iter().chain(of_fleet);
    let tls = config.tls;
    if let (Some(chain), Some(key)) = (tls.cert, tls.key) {
        return Ok(Wanted::Given { chain, key });
    }
    let mut names = [tls.names, vec![status::hostname()?, "localhost".into(), "127.0.0.1".into()]].concat();
    names.extend(previews.map(|suffix| format!("*.{}", suffix.trim_matches('.'))));
    names.extend(network::addresses()?.into_iter().map(|(_, address)| address.to_string()));
    // Apple's systems refuse one that lasts for years.
    let month = Offset::UTC.to_datetime(Timestamp::now()).date().first_of_month();
    let valid = if status::clock_is_synchronized() { [month - 1.month(), month + 11.months()] } else { ALWAYS };
    Ok(Wanted::Issued { names, valid })
}

fn parameters(names: Vec<String>, common_name: &str, valid: [Date; 2]) -> Result<CertificateParams> {
    let mut parameters = CertificateParams::new(names)?;
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    [parameters.not_before, parameters.not_after] =
        valid.map(|day| rcgen::date_time_ymd(day.year().into(), day.month() as u8, day.day() as u8));
    Ok(parameters)
}

/// Gives the authority's parameters. They follow from its key alone, so they need not be read from its certificate.
fn authority_parameters(key: &KeyPair) -> Result<CertificateParams> {
    let name = format!("Mayfly appliance {}", hex::encode(&Sha256::digest(key.public_key_raw())[..8]));
    let mut parameters = parameters(Vec::new(), &name, ALWAYS)?;
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    Ok(parameters)
}

fn authority() -> Result<(KeyPair, String)> {
    let path = data::kept(AUTHORITY);
    let _alone = files::lock("authority")?;
    if !path.exists() {
        let key = KeyPair::generate()?;
        files::write(&path, &(key.serialize_pem() + &authority_parameters(&key)?.self_signed(&key)?.pem()))?;
    }
    let text = std::fs::read_to_string(path)?;
    let (key, certificate) = text.split_at(text.find(CERTIFICATE).context("the appliance's authority is damaged")?);
    Ok((KeyPair::from_pem(key)?, certificate.into()))
}

pub fn authority_certificate() -> Result<String> {
    Ok(authority()?.1)
}

fn install(wanted: &Wanted) -> Result<()> {
    let (server, pinned) = match wanted {
        Wanted::Given { chain, key } => (format!("{chain}\n{key}\n"), chain.clone()),
        Wanted::Issued { names, valid } => {
            let (signer, authority) = authority()?;
            let key = KeyPair::generate()?;
            let mut leaf = parameters(names.clone(), &names[0][..names[0].len().min(64)], *valid)?;
            leaf.is_ca = IsCa::ExplicitNoCa;
            leaf.use_authority_key_identifier_extension = true;
            leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
            leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            let leaf = leaf.signed_by(&key, &Issuer::new(authority_parameters(&signer)?, signer))?;
            ([leaf.pem(), authority.clone(), key.serialize_pem()].concat(), authority)
        }
    };
    files::write(SERVER, &server)?;
    let fingerprint = fingerprint(&certificates(pinned.as_bytes())?[0]);
    state::change(|state| state.tls_fingerprint = Some(fingerprint))
}

pub fn run() -> Result<()> {
    let mut current = None;
    loop {
        let wanted = wanted()?;
        if current.as_ref() != Some(&wanted) {
            install(&wanted)?;
            sd_notify::notify(&[sd_notify::NotifyState::Ready])?;
            current = Some(wanted);
        }
        std::thread::sleep(Duration::from_secs(2));
    }
}
