//! The supervisor's own secrets: the master key, and its TLS certificate.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mayfly_ledger::Ledger;
use mayfly_ledger::vault::Vault;
use mayfly_types::config::Config;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;

use crate::data_dir::write_durably;

/// Makes the master key if there is none and nothing needs one.
pub async fn vault(config: &Config, ledger: &Ledger) -> Result<Vault> {
    let credential =
        std::env::var_os("CREDENTIALS_DIRECTORY").map(|directory| PathBuf::from(directory).join("mayfly.master-key"));
    let chosen = config.master_key_file.clone().or(credential.filter(|credential| credential.exists()));
    let path = chosen.unwrap_or_else(|| config.data_dir.join("master.key"));
    open_vault(&path, ledger).await.with_context(|| format!("cannot use the master key {}", path.display()))
}

async fn open_vault(path: &Path, ledger: &Ledger) -> Result<Vault> {
    if fs::metadata(path).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        ensure!(
            !ledger.read(Vault::is_in_use).await?,
            "it is missing, and the ledger has secrets sealed under it: restore it"
        );
        write_durably(path, &hex::encode(mayfly_types::random_bytes::<32>()))?;
    }
    // A systemd credential may show the mask of its ACL as the group's bits.
    ensure!(fs::metadata(path)?.permissions().mode() & 0o027 == 0, "others can read or change it: make its mode 0600");
    let key =
        hex::FromHex::from_hex(fs::read_to_string(path)?.trim()).ok().context("it must be 64 hexadecimal digits")?;
    let vault = Vault::new(key);
    Ok(ledger.read(move |db| vault.verify(db).map(|()| vault)).await?)
}

pub fn tls(config: &Config) -> Result<Option<Arc<rustls::ServerConfig>>> {
    let (Some(chain), Some(key)) = (&config.tls_cert, &config.tls_key) else { return Ok(None) };
    let read = || mayfly_outbound::certificates(&fs::read(chain)?);
    let chain = read().with_context(|| format!("cannot use `tls_cert` {}", chain.display()))?;
    let key = PrivateKeyDer::from_pem_file(key).with_context(|| format!("cannot use `tls_key` {}", key.display()))?;
    let server =
        rustls::ServerConfig::builder_with_provider(mayfly_outbound::crypto()).with_safe_default_protocol_versions()?;
    let server =
        server.with_no_client_auth().with_single_cert(chain, key).context("`tls_key` does not suit `tls_cert`")?;
    Ok(Some(Arc::new(server)))
}
