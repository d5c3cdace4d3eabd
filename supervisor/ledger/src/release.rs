//! The one path by which all resources are released.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures_util::future::join_all;
use jiff::Timestamp;
use mayfly_types::Outcome;
use mayfly_util::failpoint;
use rusqlite::Connection;

use crate::db::resources;
use crate::error::Result;
use crate::ledger::Ledger;
use crate::model::{Attempt, Gone, Kind, Resource, Row};

/// A release that takes longer has failed, and the rest go on without it.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(20);

/// What a holder still has after a release of everything.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Left {
    Nothing,
    OnlyRemote,
    OnHost,
}

/// Every kind that this supervisor knows.
#[derive(Clone)]
pub struct Kinds(pub Vec<Arc<dyn Kind>>);

/// Resources whose outcomes are recorded in one commit.
struct Batch {
    /// The name of that commit's failpoints.
    step: &'static str,
    rows: Vec<Row>,
}

impl Kinds {
    fn of(&self, resource: &Resource) -> Option<&Arc<dyn Kind>> {
        self.0.iter().find(|kind| kind.name() == resource.kind)
    }

    fn is_remote(&self, row: &Row) -> bool {
        self.of(&row.resource).is_some_and(|kind| kind.is_remote())
    }

    /// Tries to release one resource, and records nothing.
    pub async fn try_release(&self, resource: &Resource) -> Attempt {
        let Resource { kind, name, .. } = resource;
        let release = async {
            failpoint::step(&format!("release.{kind}")).await?;
            let kind = self.of(resource).context("this version does not know its kind")?;
            kind.release(resource).await
        };
        let result = match tokio::time::timeout(RELEASE_TIMEOUT, release).await {
            Ok(result) => result,
            Err(_) => Err(anyhow!("its release did not finish within {RELEASE_TIMEOUT:?}")),
        };
        match result {
            Ok(Gone::Released) => Attempt { outcome: Outcome::Released, error: None },
            Ok(Gone::AlreadyAbsent) => Attempt { outcome: Outcome::AlreadyAbsent, error: None },
            Err(error) => {
                tracing::warn!(kind, name, "release failed: {error:#}");
                Attempt { outcome: Outcome::Failed, error: Some(format!("{error:#}")) }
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
        self.release_due(ledger, holder, resources::open, now, conclude).await
    }

    /// Releases what `holder` has retired, and leaves it the rest.
    pub async fn release_retired(&self, ledger: &Ledger, holder: &str, now: impl Fn() -> Timestamp) -> Result<Left> {
        self.release_due(ledger, holder, resources::retired, now, |_, _| Ok(())).await
    }

    /// Releases the rows that the query `due` finds for `holder`.
    async fn release_due(
        &self,
        ledger: &Ledger,
        holder: &str,
        due: fn(&Connection, &str) -> Result<Vec<Row>>,
        now: impl Fn() -> Timestamp,
        conclude: impl Fn(&Connection, Timestamp) -> Result<()> + Clone + Send + 'static,
    ) -> Result<Left> {
        let _releasing = ledger.lock_for_release(holder).await;
        let owned_holder = holder.to_owned();
        let mut left = ledger.read(move |db| due(db, &owned_holder)).await?;

        for Batch { step, mut rows } in self.batches(&left) {
            // A row may have been abandoned while an earlier batch was being released.
            rows.retain(|row| left.iter().any(|open| open.id == row.id));
            let attempts = self.release_in_order(&rows).await;

            let holder = holder.to_owned();
            let now = now();
            let conclude = conclude.clone();
            let record = move |db: &Connection| {
                for (row, attempt) in rows.iter().zip(attempts) {
                    resources::record_attempt(db, row.id, attempt, now)?;
                }
                let left = due(db, &holder)?;
                if left.is_empty() {
                    conclude(db, now)?;
                }
                Ok(left)
            };
            left = ledger.write_even_if_full(step, record).await?;
            if left.is_empty() {
                return Ok(Left::Nothing);
            }
        }
        let all_are_remote = left.iter().all(|row| self.is_remote(row));
        Ok(if all_are_remote { Left::OnlyRemote } else { Left::OnHost })
    }

    /// What is on the host comes first, and shares one commit. Each remote resource has a commit of its own, so that a
    /// crash repeats at most one remote call.
    fn batches(&self, rows: &[Row]) -> Vec<Batch> {
        let (remote, on_host): (Vec<_>, Vec<_>) = rows.iter().cloned().partition(|row| self.is_remote(row));
        let mut batches = vec![Batch { step: "outcomes", rows: on_host }];
        for row in remote {
            batches.push(Batch { step: "remote_outcome", rows: vec![row] });
        }
        batches
    }

    /// Gives one attempt for each row. Neighbours whose kind shares its release are released together.
    async fn release_in_order(&self, rows: &[Row]) -> Vec<Attempt> {
        let go_together = |one: &Row, next: &Row| {
            one.resource.kind == next.resource.kind && self.of(&one.resource).is_some_and(|kind| kind.shares_release())
        };
        let groups: Vec<_> = rows.chunk_by(go_together).collect();
        let mut attempts = Vec::new();
        for group in groups {
            let releases: Vec<_> = group.iter().map(|row| self.try_release(&row.resource)).collect();
            attempts.extend(join_all(releases).await);
        }
        attempts
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::sync::Mutex;

    use async_trait::async_trait;
    use mayfly_types::OrgId;
    use proptest::prelude::*;

    use super::*;
    use crate::audit;
    use crate::db::resources::{outcomes, record};
    use crate::db::settings::set_setting;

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
        assert_eq!(orphans, &made - &left);
        assert_eq!(missing, &left - &made);

        faults.push(BTreeSet::new());
        for stuck in faults {
            *host.stuck.lock().unwrap() = stuck.clone();
            let conclude = |db: &Connection, _| set_setting(db, "done", "");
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
