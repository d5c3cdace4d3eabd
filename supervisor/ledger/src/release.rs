//! The one path by which all resources are released.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures_util::future::join_all;
use jiff::Timestamp;
use mayfly_types::Outcome;
use rusqlite::Connection;

use crate::resource::{self, Gone, Kind, Resource, Row};
use crate::{Ledger, Result};
use mayfly_util::failpoint;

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
        let late = |_| Err(anyhow!("its release did not finish within {RELEASE_TIMEOUT:?}"));
        match tokio::time::timeout(RELEASE_TIMEOUT, release).await.unwrap_or_else(late) {
            Ok(Gone::Released) => (Outcome::Released, None),
            Ok(Gone::AlreadyAbsent) => (Outcome::AlreadyAbsent, None),
            Err(error) => {
                tracing::warn!(kind, name, "release failed: {error:#}");
                (Outcome::Failed, Some(format!("{error:#}")))
            }
        }
    }

    /// Gives each row's id with its outcome.
    async fn release_in_order(&self, rows: &[Row]) -> Vec<(i64, (Outcome, Option<String>))> {
        let go_together = |one: &Row, next: &Row| {
            one.resource.kind == next.resource.kind && self.of(&one.resource).is_some_and(|kind| kind.shares_release())
        };
        let mut outcomes = Vec::new();
        for group in rows.chunk_by(go_together).collect::<Vec<_>>() {
            outcomes.extend(join_all(group.iter().map(|row| self.release(&row.resource)).collect::<Vec<_>>()).await);
        }
        rows.iter().map(|row| row.id).zip(outcomes).collect()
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
        self.release_some(ledger, holder, resource::open, now, conclude).await
    }

    /// The same for what a holder that lives on has retired.
    pub async fn release_retired(&self, ledger: &Ledger, holder: &str, now: impl Fn() -> Timestamp) -> Result<Left> {
        self.release_some(ledger, holder, resource::retired, now, |_, _| Ok(())).await
    }

    async fn release_some(
        &self,
        ledger: &Ledger,
        holder: &str,
        due: fn(&Connection, &str) -> Result<Vec<Row>>,
        now: impl Fn() -> Timestamp,
        conclude: impl Fn(&Connection, Timestamp) -> Result<()> + Clone + Send + 'static,
    ) -> Result<Left> {
        let name = holder.to_owned();
        let _turn = ledger.releasing.lock(holder).await;
        let mut left = ledger.read(move |db| due(db, &name)).await?;
        let (remote, on_host): (Vec<_>, Vec<_>) = left.iter().cloned().partition(|row| self.is_remote(row));

        // What is on the host shares one commit. Each remote call has its own, so that a crash repeats at most one.
        let batches =
            std::iter::once(("outcomes", on_host)).chain(remote.into_iter().map(|row| ("remote_outcome", vec![row])));
        for (step, mut batch) in batches.collect::<Vec<_>>() {
            // One may have been abandoned meanwhile.
            batch.retain(|row| left.iter().any(|open| open.id == row.id));
            let results = self.release_in_order(&batch).await;
            let holder = holder.to_owned();
            let now = now();
            let conclude = conclude.clone();
            let close = move |db: &Connection| {
                results
                    .into_iter()
                    .try_for_each(|(id, (outcome, error))| resource::close(db, id, outcome, error, now))?;
                let left = due(db, &holder)?;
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

    use async_trait::async_trait;
    use mayfly_types::OrgId;

    use super::*;
    use crate::audit;
    use crate::change;
    use crate::resource::*;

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
