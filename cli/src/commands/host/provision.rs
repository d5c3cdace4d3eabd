//! Preparing an appliance's configuration. None of this needs a connection.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use mayfly_types::appliance::HostConfigText;
use mayfly_types::config::MAX_FILE_BYTES;
use mayfly_types::host_config::HostConfig;
use ring::signature::Ed25519KeyPair;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::pki_types::pem::PemObject;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::ui::print::{self, Printer};

/// The text of a valid configuration, and what it says.
pub fn read_config(path: &Path) -> Result<(String, HostConfig)> {
    let mut file = Vec::new();
    let read =
        std::fs::File::open(path).and_then(|opened| opened.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut file));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    let config = HostConfig::parse(&file).with_context(|| path.display().to_string())?;
    Ok((String::from_utf8(file)?, config))
}

pub fn signature_path(config: &Path) -> PathBuf {
    let mut name = config.as_os_str().to_owned();
    name.push(".sig");
    name.into()
}

/// Reads a configuration, and the signature beside it if there is one.
pub fn read_signed(path: &Path) -> Result<HostConfigText> {
    let beside = signature_path(path);
    let signature = beside.exists().then(|| std::fs::read(&beside)).transpose();
    let signature = signature.with_context(|| format!("cannot read {}", beside.display()))?.map(hex::encode);
    Ok(HostConfigText { toml: read_config(path)?.0, signature })
}

pub fn check_config(path: &Path, out: Printer) -> Result<()> {
    let keys = read_config(path)?.1.privileged_keys();
    out.show(&json!({"valid": true, "needs_signature_for": keys}), |_| match &keys[..] {
        [] => "Valid".into(),
        keys => format!("Valid. It sets `{}`, so from the network it must be signed", keys.join("`, `")),
    })
}

pub fn sign_config(paths: &[PathBuf], key: &Path) -> Result<()> {
    let der =
        PrivatePkcs8KeyDer::from_pem_file(key).with_context(|| format!("cannot read the key {}", key.display()))?;
    let signer = Ed25519KeyPair::from_pkcs8_maybe_unchecked(der.secret_pkcs8_der()).ok();
    let signer = signer.with_context(|| format!("{} is not an Ed25519 key", key.display()))?;
    for path in paths {
        let signature = signer.sign(read_config(path)?.0.as_bytes());
        let target = signature_path(path);
        std::fs::write(&target, signature).with_context(|| format!("cannot write {}", target.display()))?;
        print::line(target.display())?;
    }
    Ok(())
}

pub fn new_key(out: Printer) -> Result<()> {
    let key = mayfly_types::new_secret();
    let hash = hex::encode(Sha256::digest(&key));
    out.show(&json!({"key": key, "admin_key_sha256": hash}), |_| {
        format!(
            "Keep this key:\n  {key}\nPut this line at the top of the configuration:\n  admin_key_sha256 = \"{hash}\""
        )
    })
}
