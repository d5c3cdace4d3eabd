//! The one shape that every resource has, and the one path by which all are released.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use async_trait::async_trait;
use jiff::Timestamp;
use mayfly_types::{OrgId, Outcome, ResourceOutcome};
use rusqlite::Connection;

use crate::{Json, Ledger, Result, Time, change, failpoint, rows};

/// A release that takes longer has failed, and the rest go on without it.
const RELEASE_PATIENCE: Duration = Duration::from_secs(20);

/// Something on the host or outside it that must not outlive its holder.
#[derive(Debug, Clone, PartialEq)]
pub struct Resource {
    pub kind: String,
    /// On the host, never used for a second resource of the kind.
    pub name: String,
    /// Whatever else its kind needs to find it.
    pub detail: serde_json::Value,
}

impl Resource {
    pub fn new(kind: &str, name: impl Into<String>) -> Self {
        Self { kind: kind.into(), name: name.into(), detail: serde_json::Value::Null }
    }
}

/// How a release succeeded. In both cases the resource has been seen to be gone.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Gone {
    Released,
    AlreadyAbsent,
}

#[async_trait]
pub trait Kind: Send + Sync {
    fn name(&self) -> &'static str;

    /// Whether it is outside this host. Such resources are released last, since that can be slow, and are not audited.
    fn is_remote(&self) -> bool {
        false
    }

    /// Removes the resource and confirms that it is gone. "Could not tell" is an error. Safe to repeat.
    async fn release(&self, resource: &Resource) -> anyhow::Result<Gone>;

    /// Lists this supervisor's resources of the kind by asking whatever holds them, never the ledger.
    async fn observe(&self) -> anyhow::Result<Vec<Resource>>;
}

#[derive(Debug, Clone)]
pub struct Row {
    id: i64,
    pub org: OrgId,
    pub holder: String,
    pub resource: Resource,
    /// Of its last release, if there has been one.
    pub outcome: Option<Outcome>,
    pub error: Option<String>,
}

/// What a holder still has after a release of everything.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Left {
    Nothing,
    OnlyRemote,
    OnHost,
}

/// Records resources that are about to be made, owners before their dependents.
pub fn record(db: &Connection, org: &OrgId, holder: &str, planned: &[Resource]) -> Result<()> {
    let sql = "INSERT INTO resources (org, holder, kind, name, detail) VALUES (?, ?, ?, ?, ?)";
    planned.iter().try_for_each(|resource| {
        change(db, sql, (org.as_str(), holder, &resource.kind, &resource.name, Json(&resource.detail))).map(drop)
    })
}

fn row(row: &rusqlite::Row<'_>) -> rusqlite::Result<Row> {
    let Json(detail) = row.get("detail")?;
    Ok(Row {
        id: row.get("id")?,
        org: row.get::<_, String>("org")?.into(),
        holder: row.get("holder")?,
        resource: Resource { kind: row.get("kind")?, name: row.get("name")?, detail },
        outcome: row.get::<_, Option<Json<_>>>("outcome")?.map(|Json(outcome)| outcome),
        error: row.get("error")?,
    })
}

pub fn all_open(db: &Connection) -> Result<Vec<Row>> {
    rows(db, "SELECT * FROM resources WHERE closed_at IS NULL", [], row)
}

/// A holder's open resources, latest first.
pub fn open(db: &Connection, holder: &str) -> Result<Vec<Row>> {
    rows(db, "SELECT * FROM resources WHERE holder = ? AND closed_at IS NULL ORDER BY id DESC", [holder], row)
}

/// How many of an organization's resources have survived a release.
pub fn failing(db: &Connection, org: &OrgId) -> Result<usize> {
    let sql = "SELECT 1 FROM resources WHERE closed_at IS NULL AND error IS NOT NULL AND org = ?";
    Ok(rows(db, sql, [org.as_str()], |_| Ok(()))?.len())
}

/// All that a holder has or had, latest first.
pub fn history(db: &Connection, holder: &str) -> Result<Vec<Row>> {
    rows(db, "SELECT * FROM resources WHERE holder = ? ORDER BY id DESC", [holder], row)
}

/// What became of each of a holder's resources, latest first.
pub fn outcomes(db: &Connection, holder: &str) -> Result<Vec<ResourceOutcome>> {
    let line = |Row { resource, outcome, error, .. }| ResourceOutcome {
        kind: resource.kind,
        name: resource.name,
        outcome: outcome.unwrap_or(Outcome::Failed),
        error: error.or_else(|| outcome.is_none().then(|| "its release has not finished yet".into())),
    };
    Ok(history(db, holder)?.into_iter().map(line).collect())
}

/// Closes a row without its resource being gone, and tells whether it was open.
pub fn abandon(db: &Connection, holder: &str, resource: &Resource, why: &str, now: Timestamp) -> Result<bool> {
    let sql = "UPDATE resources SET outcome = ?, error = ?, closed_at = ?
               WHERE holder = ? AND kind = ? AND name = ? AND closed_at IS NULL";
    change(db, sql, (Json(Outcome::Abandoned), why, Time(now), holder, &resource.kind, &resource.name))
}

/// Deletes a holder's closed rows.
pub fn forget(db: &Connection, holder: &str) -> Result<()> {
    change(db, "DELETE FROM resources WHERE holder = ? AND closed_at IS NOT NULL", [holder]).map(drop)
}

/// Every kind that this supervisor knows.
#[derive(Clone)]
pub struct Kinds(pub Vec<Arc<dyn Kind>>);

impl Kinds {
    fn of(&self, resource: &Resource) -> Option<&Arc<dyn Kind>> {
        self.0.iter().find(|kind| kind.name() == resource.kind)
    }

    fn is_remote(&self, row: &Row) -> bool {
        self.of(&row.resource).is_some_and(|kind| kind.is_remote())
    }

    /// Gives the outcome, with the cause if it failed.
    pub async fn release(&self, resource: &Resource) -> (Outcome, Option<String>) {
        let Resource { kind, name, .. } = resource;
        let release = async {
            failpoint::step(&format!("release.{kind}")).await?;
            self.of(resource).context("this version does not know its kind")?.release(resource).await
        };
        let late = |_| Err(anyhow!("its release did not finish within {RELEASE_PATIENCE:?}"));
        match tokio::time::timeout(RELEASE_PATIENCE, release).await.unwrap_or_else(late) {
            Ok(Gone::Released) => (Outcome::Released, None),
            Ok(Gone::AlreadyAbsent) => (Outcome::AlreadyAbsent, None),
            Err(error) => {
                tracing::warn!(kind, name, "release failed: {error:#}");
                (Outcome::Failed, Some(format!("{error:#}")))
            }
        }
    }

    /// Releases all that `holder` still has, latest first, so dependents go before their owners. One failure stops no
    /// other release. If nothing is left, `conclude` runs in the commit that closes the last row.
    pub async fn release_all(
        &self,
        ledger: &Ledger,
        holder: &str,
        now: impl Fn() -> Timestamp,
        conclude: impl Fn(&Connection, Timestamp) -> Result<()> + Clone + Send + 'static,
    ) -> Result<Left> {
        let name = holder.to_owned();
        let mut left = ledger.read(move |db| open(db, &name)).await?;
        let (remote, on_host): (Vec<_>, Vec<_>) = left.iter().cloned().partition(|row| self.is_remote(row));
        // What is on the host shares one commit. Each remote call has its own, so that a crash repeats at most one.
        let batches =
            std::iter::once(("outcomes", on_host)).chain(remote.into_iter().map(|row| ("remote_outcome", vec![row])));
        for (step, batch) in batches.collect::<Vec<_>>() {
            let mut results = Vec::new();
            for row in batch {
                // It may have been abandoned meanwhile.
                if left.iter().any(|open| open.id == row.id) {
                    results.push((row.id, self.release(&row.resource).await));
                }
            }
            let (holder, now, conclude) = (holder.to_owned(), now(), conclude.clone());
            let close = move |db: &Connection| {
                for (id, (outcome, error)) in results {
                    let sql =
                        "UPDATE resources SET outcome = ?, error = ?, closed_at = ? WHERE id = ? AND closed_at IS NULL";
                    change(db, sql, (Json(outcome), &error, error.is_none().then_some(Time(now)), id))?;
                }
                let left = open(db, &holder)?;
                if left.is_empty() {
                    conclude(db, now)?;
                }
                Ok(left)
            };
            left = ledger.write_even_if_full(step, close).await?;
            if left.is_empty() {
                return Ok(Left::Nothing);
            }
        }
        Ok(if left.iter().all(|row| self.is_remote(row)) { Left::OnlyRemote } else { Left::OnHost })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::sync::Mutex;

    use proptest::prelude::*;

    use super::*;
    use crate::audit;

    /// Resources that are numbers in a set, some of which refuse to go.
    #[derive(Default)]
    struct Numbers {
        present: Mutex<BTreeSet<u8>>,
        stuck: Mutex<BTreeSet<u8>>,
        tried: Mutex<Vec<u8>>,
    }

    #[async_trait]
    impl Kind for Numbers {
        fn name(&self) -> &'static str {
            "number"
        }

        async fn release(&self, resource: &Resource) -> anyhow::Result<Gone> {
            let number = resource.name.parse()?;
            self.tried.lock().unwrap().push(number);
            anyhow::ensure!(!self.stuck.lock().unwrap().contains(&number), "{number} is stuck");
            Ok(if self.present.lock().unwrap().remove(&number) { Gone::Released } else { Gone::AlreadyAbsent })
        }

        async fn observe(&self) -> anyhow::Result<Vec<Resource>> {
            Ok(self.present.lock().unwrap().iter().map(|number| Resource::new("number", number.to_string())).collect())
        }
    }

    fn numbers(below: u8) -> impl Strategy<Value = BTreeSet<u8>> {
        prop::collection::btree_set(0..below, 0..=usize::from(below))
    }

    async fn check(made: BTreeSet<u8>, mut faults: Vec<BTreeSet<u8>>) {
        let directory = tempfile::tempdir().unwrap();
        let ledger = Ledger::open(&directory.path().join("ledger.db")).unwrap();
        let host = Arc::new(Numbers { present: Mutex::new(made.clone()), ..Numbers::default() });
        let kinds = Kinds(vec![host.clone()]);
        let planned: Vec<_> = (0..6).map(|number| Resource::new("number", number.to_string())).collect();
        ledger.write("plan", move |db| record(db, &OrgId::system(), "holder", &planned)).await.unwrap();

        let found = audit::compare(&ledger, &kinds, |_| true).await.unwrap();
        let orphans: BTreeSet<u8> = found.orphans.iter().map(|orphan| orphan.name.parse().unwrap()).collect();
        let missing: BTreeSet<u8> = found.missing.iter().map(|row| row.resource.name.parse().unwrap()).collect();
        let mut left: BTreeSet<u8> = (0..6).collect();
        assert_eq!((orphans, missing), (&made - &left, &left - &made));

        faults.push(BTreeSet::new());
        for stuck in faults {
            *host.stuck.lock().unwrap() = stuck.clone();
            let conclude = |db: &Connection, _| change(db, "REPLACE INTO settings VALUES ('done', '')", []).map(drop);
            let clean = kinds.release_all(&ledger, "holder", Timestamp::now, conclude).await.unwrap() == Left::Nothing;
            assert!(std::mem::take(&mut *host.tried.lock().unwrap()).iter().eq(left.iter().rev()));
            left = &left & &stuck;
            assert_eq!(clean, left.is_empty());
            assert_eq!(clean, ledger.setting("done").await.unwrap().is_some());
            for line in ledger.read(|db| outcomes(db, "holder")).await.unwrap() {
                let number = line.name.parse().unwrap();
                let expected = match (left.contains(&number), made.contains(&number)) {
                    (true, _) => (Outcome::Failed, Some(format!("{number} is stuck"))),
                    (false, true) => (Outcome::Released, None),
                    (false, false) => (Outcome::AlreadyAbsent, None),
                };
                assert_eq!((line.outcome, line.error), expected);
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]
        #[test]
        fn the_ledger_never_reports_more_than_happened(made in numbers(8), faults in prop::collection::vec(numbers(6), 0..4)) {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(check(made, faults));
        }
    }
}
