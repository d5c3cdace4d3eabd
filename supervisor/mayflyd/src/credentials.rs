//! The supervisor's own secrets: the master key, and the first admin key.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mayfly_ledger::Ledger;
use mayfly_ledger::vault::Vault;
use mayfly_tenancy::Tenancy;
use mayfly_types::config::Config;

use crate::data_dir::write_durably;

fn master_key_file(config: &Config) -> PathBuf {
    let credential =
        std::env::var_os("CREDENTIALS_DIRECTORY").map(|directory| PathBuf::from(directory).join("mayfly.master-key"));
    let chosen = config.master_key_file.clone().or(credential.filter(|credential| credential.exists()));
    chosen.unwrap_or_else(|| config.data_dir.join("master.key"))
}

/// Makes the master key if there is none and nothing needs one.
pub async fn vault(config: &Config, ledger: &Ledger) -> Result<Vault> {
    let path = master_key_file(config);
    open_vault(&path, ledger).await.with_context(|| format!("cannot use the master key {}", path.display()))
}

/// Makes a control plane's master key if there is none. PostgreSQL then tells whether it is the fleet's.
pub fn control_vault(config: &Config) -> Result<Vault> {
    let path = master_key_file(config);
    let open = || {
        if !fs::exists(&path)? {
            write_new_key(&path)?;
        }
        read_key(&path)
    };
    open().map(Vault::new).with_context(|| format!("cannot use the master key {}", path.display()))
}

fn write_new_key(path: &Path) -> Result<()> {
    write_durably(path, &hex::encode(mayfly_types::random_bytes::<32>()))
}

async fn open_vault(path: &Path, ledger: &Ledger) -> Result<Vault> {
    if fs::metadata(path).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        ensure!(
            !ledger.read(Vault::is_in_use).await?,
            "it is missing, and the ledger has secrets sealed under it: restore it, or set `master_key_file`"
        );
        write_new_key(path)?;
    }
    let vault = Vault::new(read_key(path)?);
    Ok(ledger.read(move |db| vault.verify(db).map(|()| vault)).await?)
}

pub fn read_key(path: &Path) -> Result<[u8; 32]> {
    // A systemd credential may show the mask of its ACL as the group's bits.
    ensure!(fs::metadata(path)?.permissions().mode() & 0o027 == 0, "others can read or change it: make its mode 0600");
    hex::FromHex::from_hex(fs::read_to_string(path)?.trim()).ok().context("it must be 64 hexadecimal digits")
}

pub fn admin_key_file(config: &Config) -> PathBuf {
    config.data_dir.join("admin.key")
}

/// Sees to it that an operator has a key.
pub async fn ensure_admin_key(config: &Config, tenancy: &Tenancy) -> Result<()> {
    if let Some(hash) = config.admin_key_hash()? {
        // The console would otherwise go on showing its key.
        let withdraw = || match config.appliance && admin_key_file(config).exists() {
            true => fs::remove_file(admin_key_file(config)).map(|()| true).map_err(mayfly_types::Error::internal),
            false => Ok(false),
        };
        tenancy.admit_admin_key(hash, withdraw).await?;
    }
    if tenancy.has_admin_key().await? { Ok(()) } else { issue_admin_key(config, tenancy).await }
}

pub async fn issue_admin_key(config: &Config, tenancy: &Tenancy) -> Result<()> {
    let name = if config.appliance { mayfly_types::CONSOLE_KEY } else { "admin" };
    let file = admin_key_file(config);
    tenancy.issue_admin_key(name, |secret| write_durably(&file, secret).map_err(mayfly_types::Error::internal)).await?;
    tracing::info!("a new admin key is in {}", file.display());
    Ok(())
}
