//! A sandbox's variables and secrets, which are sealed under its own key before the ledger sees them.

use mayfly_catalog::Environment;
use mayfly_ledger::vault::Vault;
use mayfly_ledger::{Connection, Result};

use crate::model::record::Record;

/// Seals an environment into a new record.
pub fn seal(db: &Connection, vault: &Vault, record: &mut Record, environment: &Environment) -> Result<()> {
    let owner = record.sandbox.id.as_str();
    if !environment.secrets.is_empty() {
        record.secrets = Some(vault.seal(db, owner, &environment.secrets)?);
    }
    if !environment.variables.is_empty() {
        record.variables = Some(vault.seal(db, owner, &environment.variables)?);
    }
    Ok(())
}

/// Opens the environment in a record. This fails once the sandbox is confirmed destroyed.
pub fn open(db: &Connection, vault: &Vault, record: &Record) -> Result<Environment> {
    let owner = record.sandbox.id.as_str();
    let mut environment = Environment::default();
    if let Some(sealed) = &record.variables {
        environment.variables = vault.open(db, owner, sealed)?;
    }
    if let Some(sealed) = &record.secrets {
        environment.secrets = vault.open(db, owner, sealed)?;
    }
    Ok(environment)
}
