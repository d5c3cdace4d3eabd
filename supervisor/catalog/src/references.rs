//! What keeps files in the store, and the collection of all that nothing keeps.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, ensure};
use async_trait::async_trait;
use mayfly_chunks::{Digest, Hold, Root};
use mayfly_ledger::resource::{self, Gone, Kind, Resource};
use mayfly_ledger::{Connection, change, rows};
use mayfly_types::{ByteCount, Error, MachineId, OrgId, Verification};
use mayfly_util::{failpoint, lock};

use crate::{Catalog, catalogue, kind};
use mayfly_util::blocking;

pub(crate) fn add(
    db: &Connection,
    org: &OrgId,
    holder: &str,
    reference: Resource,
    files: &[Digest],
) -> mayfly_ledger::Result<()> {
    insert(db, org, &reference, files)?;
    resource::record(db, org, holder, &[Resource { detail: org.as_str().into(), ..reference }])
}

/// Changes the files of one that is recorded.
pub(crate) fn replace(
    db: &Connection,
    org: &OrgId,
    reference: &Resource,
    files: &[Digest],
) -> mayfly_ledger::Result<()> {
    let sql = "DELETE FROM store_references WHERE name = ? AND file NOT IN (SELECT value FROM json_each(?))";
    change(db, sql, (&reference.name, mayfly_ledger::Json(files)))?;
    insert(db, org, reference, files)
}

fn insert(db: &Connection, org: &OrgId, reference: &Resource, files: &[Digest]) -> mayfly_ledger::Result<()> {
    let sql = "INSERT OR IGNORE INTO store_references (name, kind, org, file) VALUES (?, ?, ?, ?)";
    let row = |file: &Digest| (&reference.name, &reference.kind, org.as_str(), file.to_string());
    files.iter().try_for_each(|file| change(db, sql, row(file)).map(drop))
}

pub(crate) fn set_remote(db: &Connection, name: &str, is_remote: bool) -> mayfly_ledger::Result<()> {
    change(db, "UPDATE store_references SET remote = ? WHERE name = ?", (is_remote, name)).map(drop)
}

/// Saved guests come first, oldest first, so that each chunk is billed to the oldest that needs it.
fn roots(db: &Connection, org: Option<&OrgId>) -> mayfly_ledger::Result<Vec<Root>> {
    let sql = "SELECT name, org, json_group_array(file), remote FROM store_references WHERE coalesce(org = ?, 1)
               GROUP BY name ORDER BY kind, min(rowid)";
    rows(db, sql, [org.map(OrgId::as_str)], |row| {
        let (scope, mayfly_ledger::Json(files)) = (row.get::<_, String>(1)?.into(), row.get(2)?);
        Ok(Root { name: row.get(0)?, scope, files, is_remote: row.get(3)? })
    })
}

/// Requests for collection, by number. One sweep serves all those for its scope that came before it began.
#[derive(Default)]
pub struct Sweeps {
    requests: u64,
    served: HashMap<OrgId, u64>,
    /// The request of each reference whose release is waiting for one, so that a retry does not start afresh.
    awaited: HashMap<String, u64>,
}

impl Sweeps {
    fn request(&mut self) -> u64 {
        self.requests += 1;
        self.requests
    }
}

/// A hold for adding to the store. What nothing has come to need when it is dropped is collected soon after.
pub struct Writing {
    catalog: Arc<Catalog>,
    org: OrgId,
    pub hold: Arc<Hold>,
}

impl Drop for Writing {
    fn drop(&mut self) {
        self.catalog.collect_soon(&self.org);
    }
}

impl Catalog {
    pub fn writing(self: &Arc<Self>, org: &OrgId) -> Writing {
        Writing { catalog: self.clone(), org: org.clone(), hold: Arc::new(self.store.hold(org)) }
    }

    /// Keeps the files that a sandbox's machine was started from, since its next snapshot is made of them.
    pub fn add_machine(
        db: &Connection,
        org: &OrgId,
        holder: &str,
        machine: &MachineId,
        files: &[Digest],
    ) -> mayfly_ledger::Result<()> {
        add(db, org, holder, Resource::new(kind::STORE_REFERENCE, machine.as_str()), files)
    }

    pub fn collect_soon(&self, scope: &OrgId) {
        lock(&self.due).insert(scope.clone());
    }

    /// For the system's scope, those of every scope.
    async fn roots(self: &Arc<Self>, scope: &OrgId) -> mayfly_ledger::Result<Vec<Root>> {
        let catalog = self.clone();
        let scope = scope.clone();
        let read = move |db: &Connection| match scope == OrgId::system() {
            true => Ok([(catalog.system_roots)(db)?, roots(db, None)?].concat()),
            false => roots(db, Some(&scope)),
        };
        self.ledger.read(read).await
    }

    /// Removes all in a scope that nothing needs, and gives its size. It goes on if the caller leaves.
    pub async fn collect_garbage(self: &Arc<Self>, scope: &OrgId) -> Result<ByteCount, Error> {
        self.collect(scope).await.map_err(crate::explain)
    }

    // SHIM: callers use `collect_garbage`, which is typed.
    pub async fn collect(self: &Arc<Self>, scope: &OrgId) -> anyhow::Result<ByteCount> {
        let request = lock(&self.sweeps).request();
        self.serve(scope, request).await
    }

    async fn serve(self: &Arc<Self>, scope: &OrgId, request: u64) -> anyhow::Result<ByteCount> {
        let catalog = self.clone();
        let scope = scope.clone();
        let is_served = move |catalog: &Self, scope: &OrgId| lock(&catalog.sweeps).served.get(scope) >= Some(&request);
        if is_served(self, &scope) {
            return Ok(ByteCount(0));
        }
        self.collect_soon(&scope);
        ensure!(self.may_delete(), "nothing is removed from the store until this boot of the host is known to be good");
        tokio::spawn(async move {
            let _alone = catalog.collecting.lock().await;
            if is_served(&catalog, &scope) {
                return Ok(ByteCount(0));
            }
            lock(&catalog.due).remove(&scope);
            let latest = lock(&catalog.sweeps).requests;
            let freed = catalog.sweep(&scope).await.inspect_err(|_| catalog.collect_soon(&scope))?;
            lock(&catalog.sweeps).served.insert(scope, latest);
            Ok(freed)
        })
        .await?
    }

    async fn sweep(self: &Arc<Self>, scope: &OrgId) -> anyhow::Result<ByteCount> {
        let collection = self.store.begin_collection();
        let roots = self.roots(scope).await?;
        let swept_scope = scope.clone();
        failpoint::step("sweep").await?;
        let (swept, roots) =
            blocking(move || collection.sweep(&swept_scope, &roots).map(|swept| (swept, roots))).await?;
        failpoint::passed("swept");
        if swept.spared {
            self.collect_soon(scope);
        }
        let of_scope = |(root, _): &(Root, ByteCount)| root.scope == *scope && !root.is_remote;
        let mut held: HashMap<_, _> =
            roots.into_iter().zip(swept.held).filter(of_scope).map(|(root, held)| (root.name, held)).collect();
        let known = self.items(Some(scope.clone())).await?;
        let changed = known
            .into_iter()
            .filter_map(|item| Some((held.remove(&item.id).filter(|held| *held != item.held)?, item.id)));
        let changed: Vec<_> = changed.collect();
        if !changed.is_empty() {
            let bill = move |db: &Connection| {
                changed.into_iter().try_for_each(|(held, id)| catalogue::amend(db, &id, |item| item.held = held))
            };
            self.ledger.write_even_if_full("held", bill).await?;
        }
        Ok(swept.freed)
    }

    /// With `all`, the scopes that are not known to hold garbage too.
    pub async fn collect_due_garbage(self: &Arc<Self>, all: bool) -> Result<ByteCount, Error> {
        self.collect_due(all).await.map_err(crate::explain)
    }

    // SHIM: callers use `collect_due_garbage`, which is typed.
    pub async fn collect_due(self: &Arc<Self>, all: bool) -> anyhow::Result<ByteCount> {
        let mut scopes = if all { self.store.scopes()? } else { lock(&self.due).iter().cloned().collect() };
        scopes.retain(|_| all || self.may_delete());
        let mut freed = 0;
        let mut outcome = Ok(());
        for scope in scopes {
            outcome = outcome.and(self.collect(&scope).await.map(|bytes| freed += bytes.0));
        }
        let store = self.store.clone();
        outcome.and(blocking(move || store.evict_images()).await).map(|()| ByteCount(freed))
    }

    /// Pins files that the ledger may not name. Those that are whole afterwards stay so.
    pub async fn pin_unnamed(&self, hold: &Hold, files: &[Digest]) {
        let _no_collection = self.collecting.lock().await;
        hold.pin(files);
    }

    /// Holds all the roots that `read` gives, as of the moment that it reads them.
    pub(crate) async fn holding<T>(
        &self,
        read: impl Future<Output = anyhow::Result<(T, Vec<Root>)>>,
    ) -> anyhow::Result<(T, Vec<Root>, HashMap<OrgId, Hold>)> {
        let _no_collection = self.collecting.lock().await;
        let (value, roots) = read.await?;
        let mut holds = HashMap::new();
        for Root { scope, files, .. } in &roots {
            holds.entry(scope.clone()).or_insert_with(|| self.store.hold(scope)).pin(files);
        }
        Ok((value, roots, holds))
    }

    /// Reads back every chunk on this host that anything needs.
    pub async fn verify(self: &Arc<Self>) -> Result<Verification, Error> {
        let verify = async {
            let read = async { Ok((self.items(None).await?, self.roots(&OrgId::system()).await?)) };
            let (items, mut roots, holds) = self.holding(read).await?;
            let names: HashMap<_, _> = items.into_iter().map(|item| (item.id, item.name)).collect();
            roots.iter_mut().for_each(|root| root.name = names.get(&root.name).unwrap_or(&root.name).clone());
            let store = self.store.clone();
            blocking(move || anyhow::Ok((store.verify(&roots), holds).0)).await
        };
        verify.await.map_err(crate::explain)
    }
}

/// The resource kinds for references. One is gone once all that only it needed is off the disk.
pub struct References(pub Arc<Catalog>, pub &'static str);

#[async_trait]
impl Kind for References {
    fn name(&self) -> &'static str {
        self.1
    }

    /// One sweep serves all the snapshots that go with a sandbox.
    fn shares_release(&self) -> bool {
        self.1 == kind::SAVED_STATE
    }

    async fn release(&self, resource: &Resource) -> anyhow::Result<Gone> {
        let Self(catalog, kind) = self;
        let name = resource.name.clone();
        let org: OrgId = resource.detail.as_str().context("its record has no organization")?.to_owned().into();
        let delete = move |db: &Connection| {
            let sql = "SELECT EXISTS (SELECT 1 FROM store_references other WHERE other.org = own.org
                       AND other.file = own.file AND other.name != own.name AND NOT other.remote)
                       FROM store_references own WHERE name = ?";
            let shared: Vec<bool> = rows(db, sql, [&name], |row| row.get(0))?;
            change(db, "DELETE FROM store_references WHERE name = ?", [&name]).map(|_| shared)
        };
        let shared = catalog.ledger.write_even_if_full("unreferenced", delete).await?;
        // A snapshot's going also moves the bill for what it shared.
        if shared.is_empty() || shared.contains(&false) || *kind == kind::SAVED_STATE {
            let request = {
                let mut sweeps = lock(&catalog.sweeps);
                let fresh = sweeps.request();
                *sweeps.awaited.entry(resource.name.clone()).or_insert(fresh)
            };
            catalog.serve(&org, request).await?;
            lock(&catalog.sweeps).awaited.remove(&resource.name);
            catalog.collect_soon(&OrgId::system());
        }
        Ok(if shared.is_empty() { Gone::AlreadyAbsent } else { Gone::Released })
    }

    async fn observe(&self) -> anyhow::Result<Vec<Resource>> {
        let (Self(catalog, kind), sql) = (self, "SELECT DISTINCT name, org FROM store_references WHERE kind = ?");
        let kind = *kind;
        let found = move |row: &rusqlite::Row<'_>| {
            Ok(Resource { detail: row.get::<_, String>(1)?.into(), ..Resource::new(kind, row.get::<_, String>(0)?) })
        };
        Ok(catalog.ledger.read(move |db| rows(db, sql, [kind], found)).await?)
    }
}
