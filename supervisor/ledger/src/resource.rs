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
    /// Never used for a second resource of the kind.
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

    /// Removes the resource and confirms that it is gone. "Could not tell" is an error. Safe to repeat.
    async fn release(&self, resource: &Resource) -> anyhow::Result<Gone>;

    /// Lists this supervisor's resources of the kind by asking whatever holds them, never the ledger.
    async fn observe(&self) -> anyhow::Result<Vec<Resource>>;
}

/// A resource whose row is still open.
#[derive(Debug, Clone)]
pub struct Open {
    id: i64,
    pub org: OrgId,
    pub holder: String,
    pub resource: Resource,
    /// Why its last release failed.
    pub error: Option<String>,
}

/// Records resources that are about to be made, owners before their dependents.
pub fn record(db: &Connection, org: &OrgId, holder: &str, planned: &[Resource]) -> Result<()> {
    let sql = "INSERT INTO resources (org, holder, kind, name, detail) VALUES (?, ?, ?, ?, ?)";
    planned.iter().try_for_each(|resource| {
        change(db, sql, (org.as_str(), holder, &resource.kind, &resource.name, Json(&resource.detail))).map(drop)
    })
}

fn open_row(row: &rusqlite::Row<'_>) -> rusqlite::Result<Open> {
    let Json(detail) = row.get("detail")?;
    Ok(Open {
        id: row.get("id")?,
        org: row.get::<_, String>("org")?.into(),
        holder: row.get("holder")?,
        resource: Resource { kind: row.get("kind")?, name: row.get("name")?, detail },
        error: row.get("error")?,
    })
}

pub fn all_open(db: &Connection) -> Result<Vec<Open>> {
    rows(db, "SELECT * FROM resources WHERE closed_at IS NULL", [], open_row)
}

/// A holder's open resources, in the order of release.
pub fn open(db: &Connection, holder: &str) -> Result<Vec<Open>> {
    rows(db, "SELECT * FROM resources WHERE holder = ? AND closed_at IS NULL ORDER BY id DESC", [holder], open_row)
}

/// What became of each of a holder's resources, in the order of release.
pub fn outcomes(db: &Connection, holder: &str) -> Result<Vec<ResourceOutcome>> {
    rows(db, "SELECT kind, name, outcome, error FROM resources WHERE holder = ? ORDER BY id DESC", [holder], |row| {
        let (outcome, error) = match row.get(2)? {
            Some(Json(outcome)) => (outcome, row.get(3)?),
            None => (Outcome::Failed, Some("its release has not finished yet".into())),
        };
        Ok(ResourceOutcome { kind: row.get(0)?, name: row.get(1)?, outcome, error })
    })
}

/// Deletes a holder's closed rows.
pub fn forget(db: &Connection, holder: &str) -> Result<()> {
    change(db, "DELETE FROM resources WHERE holder = ? AND closed_at IS NOT NULL", [holder]).map(drop)
}

/// Every kind that this supervisor knows.
#[derive(Clone)]
pub struct Kinds(pub Vec<Arc<dyn Kind>>);

impl Kinds {
    pub async fn release(&self, resource: &Resource) -> anyhow::Result<Gone> {
        let kind = self.0.iter().find(|kind| kind.name() == resource.kind);
        let kind = kind.with_context(|| format!("this version does not know the kind {:?}", resource.kind))?;
        let release = async {
            failpoint::step(&format!("release.{}", resource.kind)).await?;
            kind.release(resource).await
        };
        let late = |_| anyhow!("its release did not finish within {RELEASE_PATIENCE:?}");
        tokio::time::timeout(RELEASE_PATIENCE, release).await.map_err(late)?
    }

    /// Releases all that `holder` still has, dependents first, and tells whether nothing is left. One failure stops
    /// no other release. If nothing is left, `conclude` runs in the commit that closes the last row.
    pub async fn release_all(
        &self,
        ledger: &Ledger,
        holder: &str,
        now: impl Fn() -> Timestamp,
        conclude: impl FnOnce(&Connection, Timestamp) -> Result<()> + Send + 'static,
    ) -> Result<bool> {
        let (holder, name) = (holder.to_owned(), holder.to_owned());
        let mut results = Vec::new();
        for row in ledger.read(move |db| open(db, &name)).await? {
            let (outcome, error) = match self.release(&row.resource).await {
                Ok(Gone::Released) => (Outcome::Released, None),
                Ok(Gone::AlreadyAbsent) => (Outcome::AlreadyAbsent, None),
                Err(error) => {
                    let Resource { kind, name, .. } = &row.resource;
                    tracing::warn!(holder, kind, name, "release failed: {error:#}");
                    (Outcome::Failed, Some(format!("{error:#}")))
                }
            };
            results.push((row.id, outcome, error));
        }
        let now = now();
        let close = move |db: &Connection| {
            for (id, outcome, error) in results {
                let sql =
                    "UPDATE resources SET outcome = ?, error = ?, closed_at = ? WHERE id = ? AND closed_at IS NULL";
                change(db, sql, (Json(outcome), &error, error.is_none().then_some(Time(now)), id))?;
            }
            let clean = open(db, &holder)?.is_empty();
            if clean {
                conclude(db, now)?;
            }
            Ok(clean)
        };
        ledger.write("outcomes", close).await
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
            let clean = kinds.release_all(&ledger, "holder", Timestamp::now, conclude).await.unwrap();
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
