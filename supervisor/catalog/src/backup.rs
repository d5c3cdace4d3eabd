//! A backup of a whole supervisor, taken while it runs.
//!
//! It is the ledger at one instant, and all that that ledger keeps, with what is in the bucket fetched. Each volume is
//! copied a little later, whole. Running sandboxes are not in it, and neither is the master key.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::Write;
use std::sync::Arc;

use anyhow::{Context, Result};
use mayfly_chunks::{Digest, Hold, Root};
use mayfly_ledger::Connection;
use mayfly_types::{Code, OrgId};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

use crate::archive::{self, Header, Writer};
use crate::catalogue::{Class, Item, select};
use crate::{Catalog, Export, Writers, explain};
use mayfly_util::blocking;

/// What had changed by the time that it was copied.
#[derive(Default, Serialize, Deserialize)]
pub struct End {
    /// How many writers each volume had had.
    pub writes: BTreeMap<String, u64>,
    /// The items that were deleted before they were reached.
    pub deleted: Vec<String>,
}

struct Backup<W: Write> {
    catalog: Arc<Catalog>,
    /// The copy.
    ledger: Connection,
    archive: Writer<W>,
    written: HashSet<(OrgId, Digest)>,
    end: End,
}

fn is_absence(error: &anyhow::Error) -> bool {
    error.downcast_ref::<mayfly_types::Error>().is_some_and(|error| error.code == Code::NotFound)
}

impl Catalog {
    pub fn master_key(&self) -> String {
        self.vault.master_key()
    }

    pub async fn backup(self: &Arc<Self>, writers: Arc<dyn Writers>) -> Result<Export, mayfly_types::Error> {
        let catalog = self.clone();
        let ledger = self.ledger.clone();
        let copy = self.store.named_scratch().map_err(explain)?;
        let read = blocking(move || {
            ledger.copy_to(copy.path())?;
            let db = Connection::open(copy.path())?;
            let items = select(&db, "state = 'ready' ORDER BY org, rowid", [])?;
            let root = |item: &Item| {
                let files = Some(item.files()).filter(|files| !files.is_empty())?;
                Some(Root { name: item.id.clone(), scope: item.org.clone(), files, is_remote: false })
            };
            let roots = items.iter().filter_map(root).collect();
            anyhow::Ok(((copy, db, items), roots))
        });
        let ((copy, ledger, items), _, holds) = self.holding(read).await.map_err(explain)?;
        Ok(crate::transfer::export(move |target| {
            let archive = Writer::new(target, &Header::Backup)?;
            let mut backup = Backup { catalog, ledger, archive, written: HashSet::new(), end: End::default() };
            backup.archive.add_file("ledger", copy.as_file())?;
            backup.add_items(&items, &holds, &*writers)?;
            backup.archive.add("end.json", &serde_json::to_vec(&backup.end)?)?;
            backup.archive.finish().map(drop)
        }))
    }
}

impl<W: Write> Backup<W> {
    fn add_items(&mut self, items: &[Item], holds: &HashMap<OrgId, Hold>, writers: &dyn Writers) -> Result<()> {
        let (volumes, saved): (Vec<_>, Vec<_>) = items.iter().partition(|item| item.class == Class::Volume);
        for item in volumes.into_iter().chain(saved) {
            let added = match holds.get(&item.org).filter(|_| item.class != Class::Volume) {
                Some(hold) => self.add_saved(item, hold),
                None => self.add_volume(item, writers),
            };
            match added {
                Err(error) if is_absence(&error) => self.end.deleted.push(item.id.clone()),
                added => added.with_context(|| format!("cannot back up {}", item.name))?,
            }
        }
        Ok(())
    }

    fn add_volume(&mut self, item: &Item, writers: &dyn Writers) -> Result<()> {
        let copy = self.catalog.store.scratch()?;
        let writes = Handle::current().block_on(self.catalog.copy_volume(&item.id, &copy, writers))?;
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

    fn add_saved(&mut self, item: &Item, hold: &Hold) -> Result<()> {
        let files = item.files();
        let org = &item.org;
        let system = &OrgId::system();
        if let Some(remote) = &item.remote {
            let fetched = archive::read(self.catalog.download(&self.ledger, remote)?, |_, entries| {
                entries.chunks(|bytes| self.add(org, "chunks", Digest::of(bytes), || Ok(bytes.into())))
            });
            // Since the ledger was copied, it may have come back or been deleted. Then its pack has gone.
            if fetched.is_err() && hold.size(&files).is_err() {
                let now = Handle::current().block_on(self.catalog.find(org, item.class, &item.name))?;
                if now.id != item.id {
                    return Err(crate::catalogue::absent(item.class, &item.name).into());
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
