//! What many sandboxes cost: in the life of one more, in memory, and when they are asked for at once.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_qemu_tests::{Rig, Sandbox, in_parallel};
use serde_json::json;

use crate::bare::Bare;
use crate::{SCRIPT, Table, runtime, sample, serving, timed};

const FEW: usize = 4;
const MANY: usize = 200;
const BURST: usize = 50;

/// What a process has that no file backs, in MiB.
fn own_memory(process: &Path) -> Result<f64> {
    let status = std::fs::read_to_string(process.join("status"))?;
    let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next());
    Ok(kib.context("it has no RssAnon")?.parse::<f64>()? / 1024.0)
}

fn idle(rig: &Rig, count: usize) -> Vec<Sandbox> {
    let api = rig.api();
    in_parallel(count, 2, |_| {
        let sandbox = api.create(json!({"ttl_seconds": 86_400}));
        sandbox.sh(SCRIPT);
        sandbox
    })
}

/// These two cannot take turns, since idle sandboxes slow the whole machine.
fn report_crowd(rig: &Rig, bare: &Bare, count: usize) -> Result<()> {
    let lives = |kind: &str| {
        Table::of(count, |table| {
            let [_, first_result, destroy] = sample(rig, &json!({}));
            table.add(kind, ["whole life"], [first_result + destroy]);
            Ok(())
        })
    };
    let mut all = idle(rig, FEW);
    let few = lives("4 idle")?;
    let before = rig.memory_mib("VmRSS");
    all.extend(idle(rig, MANY - FEW));
    few.and(lives("200 idle")?).compare("200 idle: whole life", "4 idle: whole life");

    let own = rig.vmms().iter().map(|vmm| own_memory(vmm)).sum::<Result<f64>>()? / MANY as f64;
    let measure = async |_, pid| own_memory(format!("/proc/{pid}").as_ref());
    let (_, bare) = runtime()?.block_on(bare.run(rig, measure))?;
    println!("{:.2}x  an idle sandbox's own {own:.1} MiB / bare QEMU's {bare:.1} MiB", own / bare);
    println!("{:.2} MiB of the supervisor for each", (rig.memory_mib("VmRSS") - before) / (MANY - FEW) as f64);
    in_parallel(MANY, 4, |number| all[number].destroy());
    Ok(())
}

fn burst(rig: &Rig, threads: usize) -> Duration {
    let api = rig.api();
    let (all, took) = timed(|| in_parallel(BURST, threads, |_| api.create(json!({}))));
    in_parallel(BURST, 4, |number| all[number].destroy());
    took
}

pub fn report(count: usize) -> Result<()> {
    let rig = serving(&[]);
    let bare = Bare::new(&rig)?;
    report_crowd(&rig, &bare, count)?;
    let table = Table::of(count.div_ceil(20), |table| {
        table.add("50 creates", ["in turn", "at once"], [1, BURST].map(|threads| burst(&rig, threads)));
        Ok(())
    })?;
    table.compare("50 creates: at once", "50 creates: in turn");
    rig.assert_clean();
    Ok(())
}
