//! A backup of a whole supervisor, taken while it runs.
//!
//! It is the ledger at one instant, and all that that ledger keeps, with what is in the bucket fetched. Each volume is
//! copied a little later, whole. Running sandboxes are not in it, and neither is the master key.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::Write;
use std::sync::Arc;

use mayfly_chunks::{Digest, Hold, Root};
use mayfly_ledger::Connection;
use mayfly_types::{Code, Describe, Error, Mib, OrgId, Result};
use mayfly_util::run_blocking;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

use crate::archive::{self, Header, Writer};
use crate::db::items;
use crate::model::item::{Class, Item, Remote, not_found};
use crate::service::archives::export::Export;
use crate::service::attachments::Writers;
use crate::service::catalog::Catalog;

/// The entry `end.json`: what changed between the copying of the ledger and the copying of the items.
#[derive(Default, Serialize, Deserialize)]
pub struct End {
    /// How many writers each volume had had.
    pub writes: BTreeMap<String, u64>,
    /// The items that were deleted before they were reached.
    pub deleted: Vec<String>,
}

struct Backup<W: Write> {
    catalog: Arc<Catalog>,
    /// The backup's copy of the ledger.
    ledger: Connection,
    archive: Writer<W>,
    written: HashSet<(OrgId, Digest)>,
    end: End,
}

/// The ledger at one instant.
struct LedgerCopy {
    file: tempfile::NamedTempFile,
    db: Connection,
    items: Vec<Item>,
}

fn root_of(item: &Item) -> Option<Root> {
    let files = item.files();
    (!files.is_empty()).then(|| Root { name: item.id.clone(), scope: item.org.clone(), files, is_remote: false })
}

impl Catalog {
    pub fn master_key(&self) -> String {
        self.vault.master_key()
    }

    /// Fetches an item by the loan that it has now. The one in the backup's ledger may have been released for good.
    async fn fetch_if_on_loan(&self, hold: &Arc<Hold>, copied: &Item) -> Result<()> {
        let item = self.find(&copied.org, copied.class, &copied.name).await?;
        match item.remote.as_ref().filter(|remote| remote.is_loan() && item.id == copied.id) {
            Some(loan) => self.fetch_loan(hold, &item, loan).await,
            None => Err(Error::internal("it is no longer on loan")),
        }
    }

    pub async fn backup(self: &Arc<Self>, writers: Arc<dyn Writers>) -> Result<Export> {
        let ledger = self.ledger.clone();
        let file = self.store.named_scratch()?;
        let copy_ledger = move || {
            ledger.copy_to(file.path())?;
            let db = Connection::open(file.path())?;
            let items = items::ready_by_org(&db)?;
            mayfly_ledger::Result::<_>::Ok(LedgerCopy { file, db, items })
        };
        let no_collection = self.collecting.lock().await;
        let LedgerCopy { file, db, items } = run_blocking(copy_ledger).await?;
        let holds = self.hold_all(&Vec::from_iter(items.iter().filter_map(root_of)));
        drop(no_collection);

        let catalog = self.clone();
        Ok(Box::new(move |target| {
            let archive = Writer::new(target, &Header::Backup)?;
            let mut backup = Backup { catalog, ledger: db, archive, written: HashSet::new(), end: End::default() };
            backup.archive.add_file("ledger", file.as_file())?;
            backup.add_items(&items, &holds, &*writers)?;
            backup.archive.add("end.json", &serde_json::to_vec(&backup.end).map_err(Error::internal)?)?;
            backup.archive.finish()?;
            Ok(())
        }))
    }
}

impl<W: Write> Backup<W> {
    fn add_items(&mut self, items: &[Item], holds: &HashMap<OrgId, Arc<Hold>>, writers: &dyn Writers) -> Result<()> {
        let (volumes, saved): (Vec<_>, Vec<_>) = items.iter().partition(|item| item.class == Class::Volume);
        for item in volumes.into_iter().chain(saved) {
            let added = match holds.get(&item.org).filter(|_| item.class != Class::Volume) {
                Some(hold) => self.add_saved(item, hold),
                None => self.add_volume(item, writers),
            };
            match added {
                Err(error) if error.code == Code::NotFound => self.end.deleted.push(item.id.clone()),
                added => added.describe_with(|| format!("cannot back up {}", item.name))?,
            }
        }
        Ok(())
    }

    fn add_volume(&mut self, item: &Item, writers: &dyn Writers) -> Result<()> {
        let copy = self.catalog.store.scratch()?;
        let writes = Handle::current().block_on(self.catalog.copy_volume(&item.id, &copy, Mib(0), writers))?;
        self.end.writes.insert(item.id.clone(), writes);
        self.archive.add_file(&format!("volumes/{}", item.id), &copy)
    }

    fn add(
        &mut self,
        scope: &OrgId,
        area: &str,
        digest: Digest,
        bytes: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<()> {
        if !self.written.contains(&(scope.clone(), digest)) {
            self.archive.add(&format!("store/{scope}/{area}/{digest}"), &bytes()?)?;
            self.written.insert((scope.clone(), digest));
        }
        Ok(())
    }

    fn add_pack(&mut self, org: &OrgId, pack: &Remote) -> Result<()> {
        archive::read(self.catalog.download(&self.ledger, pack)?, |_, entries| {
            while let Some(bytes) = entries.take_chunk()? {
                self.add(org, "chunks", Digest::of(&bytes), || Ok(bytes))?;
            }
            Ok::<_, Error>(())
        })
    }

    fn add_saved(&mut self, item: &Item, hold: &Arc<Hold>) -> Result<()> {
        let files = item.files();
        let org = &item.org;
        let system = &OrgId::system();
        if let Some(remote) = &item.remote {
            let fetched = if remote.is_loan() {
                Handle::current().block_on(self.catalog.fetch_if_on_loan(hold, item))
            } else {
                self.add_pack(org, remote)
            };
            // Since the ledger was copied, it may have come back or been deleted. Then its pack has gone.
            if fetched.is_err() && hold.size(&files).is_err() {
                let now = Handle::current().block_on(self.catalog.find(org, item.class, &item.name))?;
                if now.id != item.id {
                    return Err(not_found(item.class, &item.name));
                }
                fetched?;
            }
        }
        let (own, shared): (Vec<_>, Vec<_>) = hold.chunks_of(&files)?.into_iter().partition(|chunk| hold.owns(*chunk));
        for chunk in own {
            self.add(org, "chunks", chunk, || Ok(hold.chunk(chunk)?))?;
        }
        for chunk in shared {
            if !self.written.contains(&(org.clone(), chunk)) {
                self.add(system, "chunks", chunk, || Ok(hold.chunk(chunk)?))?;
            }
        }
        let of_system = self.catalog.store.hold(system);
        for file in files {
            let scope = if of_system.has(file) { system } else { org };
            self.add(scope, "manifests", file, || Ok(hold.manifest(file)?.encode()))?;
        }
        Ok(())
    }
}
