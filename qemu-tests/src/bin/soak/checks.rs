//! What must hold after each tenth of the soak, and at its end.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use mayfly_qemu_tests::{Api, Census, Internet, Rig, until};
use serde_json::Value;

use crate::lifecycle::Answered;

const MAX_GROWTH: f64 = 1.15;
/// A slot in the pool holds its namespace, its tap and a netlink socket.
const DESCRIPTORS_PER_SLOT: usize = 3;

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

/// What the host holds while it has no sandbox.
pub struct Sample {
    pub resident_mib: f64,
    /// The supervisor's descriptors, for as many slots as it had at the start.
    pub descriptors: usize,
    census: Census,
}

impl Sample {
    /// Waits until the last sandboxes have expired, and checks that they left nothing.
    pub fn take(rig: &Rig, before: &Census) -> Self {
        until("the last have expired", || rig.api().list("/v1/sandboxes").is_empty());
        // A full disk costs the cache its images, and this create brings them back.
        rig.create().destroy();
        rig.assert_no_machines();
        until("the store is as it was", || rig.census().files == before.files);
        rig.assert_clean();

        // A slot whose VMM was adopted joins the pool, so the pool may have grown.
        let census = rig.settled_census();
        let descriptors = census.descriptors.len() + DESCRIPTORS_PER_SLOT * before.links.len()
            - DESCRIPTORS_PER_SLOT * census.links.len();
        Self { resident_mib: rig.memory_mib("VmRSS"), descriptors, census }
    }
}

/// Every receipt, by its sandbox's id.
pub struct Receipts(BTreeMap<String, Value>);

impl Receipts {
    pub fn fetch(api: &Api) -> Self {
        let receipts = api.list("/v1/receipts").into_iter();
        Self(receipts.map(|receipt| (text(&receipt["id"]), receipt)).collect())
    }

    /// Checks that no answered create was lost, and that every external resource was destroyed.
    pub fn check_answered(&self, answered: &[Answered], internet: &Internet) -> Result<()> {
        let requests = internet.requests();
        for Answered { id, has_external_resource, .. } in answered {
            let was_kept = self.0.get(id).is_some_and(|receipt| !text(&receipt["reason"]).starts_with("create"));
            ensure!(was_kept, "{id} was answered, then lost");
            if *has_external_resource {
                ensure!(requests.iter().any(|request| request.line.ends_with(id)), "{id}'s outside resource survives");
            }
        }
        Ok(())
    }

    /// Checks that each sandbox's bill equals its receipt.
    pub fn check_usage(&self, api: &Api) -> Result<()> {
        for row in api.list("/v1/usage") {
            let subject = text(&row["group"]);
            if subject.starts_with("snap") || subject.starts_with("vol") {
                continue;
            }
            let usage = self.0[&subject]["usage"].as_object().context("a receipt has no usage")?;
            let is_equal = usage.iter().all(|(name, figure)| row[name] == *figure);
            ensure!(is_equal, "the bill {row} is not the receipt's {usage:?}");
        }
        Ok(())
    }

    /// Checks that every sandbox was destroyed, and counts them by reason.
    pub fn count_reasons(&self) -> Result<BTreeMap<String, usize>> {
        let mut reasons = BTreeMap::new();
        for receipt in self.0.values() {
            ensure!(receipt["status"] == "destroyed", "{receipt}");
            *reasons.entry(text(&receipt["reason"])).or_default() += 1;
        }
        Ok(reasons)
    }

    /// Counts the failed creates by their cause, less the words that have digits, such as ids and paths.
    pub fn count_failed_creates(&self) -> BTreeMap<String, usize> {
        let mut causes = BTreeMap::new();
        for receipt in self.0.values().filter(|receipt| receipt["reason"] == "create_failed") {
            let note = text(&receipt["notes"][0]);
            let words: Vec<_> = note.split(' ').filter(|word| !word.contains(char::is_numeric)).collect();
            *causes.entry(words.join(" ")).or_default() += 1;
        }
        causes
    }
}

/// Checks the samples of the ten tenths for residue and growth. Gives the growth in memory since the sixth.
pub fn check_samples(before: &Census, samples: &[Sample]) -> Result<f64> {
    let after = &samples[9].census;
    let is_same = after.files == before.files && after.mounts == before.mounts && after.processes == before.processes;
    ensure!(is_same, "residue: {after:?}");

    let is_flat = samples.iter().all(|sample| sample.descriptors == before.descriptors.len());
    ensure!(is_flat, "descriptors are not flat");

    let warm = samples[5].resident_mib;
    let last = samples[9].resident_mib;
    ensure!(last / warm <= MAX_GROWTH, "memory grew from {warm:.1} to {last:.1} MiB");
    Ok(last / warm)
}
