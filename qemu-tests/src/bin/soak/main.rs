//! `./dev soak [LIFECYCLES] [SEED] [RARITY] [POOL]`: mixed lifecycles, four at a time, while the supervisor and VMMs are
//! killed, and the disk is filled. Fills and kills of the supervisor come `RARITY` times less often than by default.
//!
//! The supervisor is killed only in the first half. Through the second, one process lives on, so that growth in its
//! memory or descriptors would show.

mod checks;
mod client;
mod dice;
mod filler;
mod killer;
mod lifecycle;
mod writer;

use std::sync::Mutex;
use std::time::Instant;

use anyhow::{Context, Result};
use mayfly_qemu_tests::{Internet, Rig, in_parallel};

use crate::checks::{Receipts, Sample, check_samples};
use crate::dice::Dice;
use crate::filler::Filler;
use crate::killer::Killer;

const AT_ONCE: usize = 4;
const DISK_MB: u64 = 8192;

fn argument(index: usize, default: u64) -> Result<u64> {
    let Some(text) = std::env::args().nth(index) else { return Ok(default) };
    text.parse().context("usage: ./dev soak [LIFECYCLES] [SEED] [RARITY] [POOL]")
}

fn main() -> Result<()> {
    let count = argument(1, 2000)? as usize;
    let dice = Dice { seed: argument(2, 1)? };
    let rarity = argument(3, 1)?.max(1);
    let pool = std::env::args().nth(4).unwrap_or("warm".into());

    let mut rig = Rig::empty(&["--spare-slots", "40", "--meter-seconds", "2", "--reconcile-seconds", "10"]);
    rig.flags.extend(["--pool", &pool, "--pool-seconds", "5"].map(Into::into));
    let mut filler = Filler::new(rig.use_small_disk(DISK_MB), dice, rarity);
    let internet = Internet::attach(&rig);
    rig.serve();
    rig.create().destroy();
    let api = rig.api();
    let before = rig.settled_census();
    let began = Instant::now();
    println!("accelerator {}, seed {}", api.get("/readyz").expect(200)["accelerator"], dice.seed);

    let killer = Mutex::new(Killer::new(rig, dice, rarity));
    let lock_killer = || killer.lock().expect("no worker has panicked");
    let run = |number: usize| {
        let answered = lifecycle::run(&api, dice, number);
        // The other lifecycles are still under way, so a kill meets them at any step.
        let mut killer = lock_killer();
        killer.maybe_kill_vmm(number);
        if number < count / 2 {
            killer.maybe_kill_supervisor(number);
        }
        answered
    };

    println!("\n{:>10}{:>9}{:>14}{:>13}", "lifecycles", "seconds", "resident MiB", "descriptors");
    let mut answered = Vec::new();
    let mut samples = Vec::new();
    for tenth in 0..10 {
        let from = count * tenth / 10;
        let to = count * (tenth + 1) / 10;
        answered.extend(filler.during(|| in_parallel(to - from, AT_ONCE, |offset| run(from + offset))));

        let sample = Sample::take(&lock_killer().rig, &before);
        let seconds = began.elapsed().as_secs();
        println!("{to:>10}{seconds:>9}{:>14.1}{:>13}", sample.resident_mib, sample.descriptors);
        samples.push(sample);
    }

    let receipts = Receipts::fetch(&api);
    receipts.check_answered(&answered, &internet)?;
    receipts.check_usage(&api)?;
    let reasons = receipts.count_reasons()?;
    let Killer { supervisor_kills: supervisors, vmm_kills: vmms, .. } = *lock_killer();
    let seconds = began.elapsed().as_secs();
    println!(
        "\n{count} lifecycles in {seconds} s; killed {supervisors} supervisors and {vmms} VMMs; receipts: {reasons:?}"
    );

    for (cause, failures) in receipts.count_failed_creates() {
        println!("{failures:>6} creates failed: {cause}");
    }

    let checked: usize = answered.iter().map(|one| one.checked_writes).sum();
    let stalls = api.list("/v1/events").iter().filter(|event| event["action"] == "sandbox.stalled").count();
    println!(
        "filled the disk {} times; guests stalled {stalls} times; {checked} answered writes read back whole",
        filler.fills
    );
    let growth = check_samples(&before, &samples)?;
    println!("no residue; memory at the end is {growth:.2}x that at six tenths");
    Ok(())
}
