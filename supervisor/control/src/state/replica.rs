//! A control plane's copy of the definitions, against which it checks keys as a host does. Each start makes it anew.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use anyhow::Context;
use mayfly_fleet::db::{definitions as rows, membership, outbox};
use mayfly_fleet::protocol::changes::Proposal;
use mayfly_ledger::vault::Vault;
use mayfly_ledger::{Connection, Ledger};
use mayfly_tenancy::Tenancy;
use mayfly_types::{Result, random_bytes};
use mayfly_util::Clock;

use crate::db::connection::Db;
use crate::db::definitions;

pub struct Replica {
    pub ledger: Ledger,
    pub tenancy: Arc<Tenancy>,
    /// Its key is only in memory, so the copy's secrets are unreadable once the process has ended.
    vault: Vault,
    version: AtomicI64,
    catching_up: tokio::sync::Mutex<()>,
}

impl Replica {
    pub async fn open(directory: &Path, clock: Clock) -> anyhow::Result<Self> {
        let failed = || format!("cannot make {} anew", directory.display());
        if directory.exists() {
            std::fs::remove_dir_all(directory).with_context(failed)?;
        }
        std::fs::create_dir(directory).with_context(failed)?;

        let ledger = Ledger::open(&directory.join("definitions.db"))?;
        ledger.write("replica", |db| membership::insert(db).and_then(|()| outbox::install(db))).await?;
        let vault = Vault::new(random_bytes());
        let tenancy = Arc::new(Tenancy::new(ledger.clone(), vault.clone(), clock));
        Ok(Self { ledger, tenancy, vault, version: AtomicI64::new(0), catching_up: Default::default() })
    }

    pub fn version(&self) -> i64 {
        self.version.load(Ordering::SeqCst)
    }

    /// Brings the copy up to what PostgreSQL has now.
    pub async fn catch_up(&self, db: &impl Db, master: &Vault) -> Result<()> {
        let wanted = definitions::version(db).await?;
        if wanted <= self.version() {
            return Ok(());
        }
        let _only_one = self.catching_up.lock().await;
        if wanted <= self.version() {
            return Ok(());
        }

        let changes = definitions::since(db, master, self.version()).await?;
        let version = changes.version;
        let vault = self.vault.clone();
        let ended_keys = self
            .ledger
            .write_even_if_full("definitions", move |db| rows::apply(db, &vault, &changes, i64::MAX))
            .await?;
        self.version.store(version, Ordering::SeqCst);
        self.tenancy.announce_changes(ended_keys);
        Ok(())
    }

    /// Gives the definitions that have been changed in the copy itself.
    pub async fn own_changes(&self) -> Result<Vec<Proposal>> {
        let vault = self.vault.clone();
        let read = move |db: &Connection| {
            let mut proposals = Vec::new();
            for pending in outbox::pending(db, 0, u32::MAX)? {
                proposals.extend(rows::proposal(db, &vault, &pending)?);
            }
            Ok(proposals)
        };
        Ok(self.ledger.read(read).await?)
    }
}
