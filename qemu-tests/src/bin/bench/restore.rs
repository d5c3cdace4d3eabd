//! Times creates beside a bare restore: plain, with a volume and from a snapshot. Then times snapshots at two sizes of
//! memory.

use anyhow::Result;
use mayfly_qemu_tests::Rig;
use serde_json::{Value, json};

use crate::bare::Bare;
use crate::measure::{LIFECYCLE_STEPS, await_spares, runtime, serving, time_lifecycle, timed};
use crate::second_rig::SecondRig;
use crate::table::Table;

const MIB: f64 = 1024.0 * 1024.0;

/// Saves a new sandbox that has written 10 MiB which cannot be compressed. The reply gains the call's `total_ms`.
fn take_snapshot(rig: &Rig, memory_mb: u64) -> Value {
    let sandbox = rig.api().create(json!({"memory_mb": memory_mb}));
    sandbox.sh("head -c 10M /dev/urandom >/file");
    let (mut snapshot, took) = timed(|| sandbox.post("/snapshots", Value::Null).expect(201));
    snapshot["total_ms"] = (took.as_millis() as u64).into();
    sandbox.destroy();
    snapshot
}

fn delete_snapshot(rig: &Rig, snapshot: &Value) {
    let id = snapshot["id"].as_str().unwrap_or_default();
    rig.api().delete(&format!("/v1/snapshots/{id}")).expect(204);
}

fn median(snapshots: &[Value], field: &str) -> f64 {
    let mut figures: Vec<_> = snapshots.iter().filter_map(|snapshot| snapshot[field].as_u64()).collect();
    figures.sort();
    figures[snapshots.len() / 2] as f64
}

fn report_snapshots(rig: &Rig, count: usize) {
    let sample = |memory_mb| {
        let snapshot = take_snapshot(rig, memory_mb);
        delete_snapshot(rig, &snapshot);
        snapshot
    };
    let mut of_small = Vec::new();
    let mut of_large = Vec::new();
    for _ in 0..count {
        of_small.push(sample(512));
        of_large.push(sample(2048));
    }

    println!("\n{:<36}{:>10}{:>10}", format!("snapshot of 10 MiB, median of {count}"), "512 MiB", "2048 MiB");
    let rows =
        [("stored, MiB", "size_bytes", MIB), ("pause, ms", "pause_ms", 1.0), ("whole call, ms", "total_ms", 1.0)];
    for (name, field, unit) in rows {
        let small = median(&of_small, field) / unit;
        let large = median(&of_large, field) / unit;
        println!("{name:<36}{small:>10.1}{large:>10.1}{:>9.2}x", large / small);
    }
}

pub fn report(count: usize) -> Result<()> {
    let rig = serving(&[]);
    let runtime = runtime()?;
    let bare = Bare::new(&rig)?;
    let pooled = SecondRig::start(|| serving(&["--pool", "started", "--pool-size", "1"]));
    println!("{}", mayfly_vmm::Driver::version(&bare.qemu));

    rig.api().create_volume("data", 1024);
    let snapshot = take_snapshot(&rig, 512);
    let kinds = [
        ("plain", json!({})),
        ("with a volume", json!({"volumes": [{"name": "data"}]})),
        ("from a snapshot", json!({"from_snapshot": snapshot["id"]})),
    ];
    let table = Table::of(count, |table| {
        for (kind, request) in &kinds {
            table.add(kind, LIFECYCLE_STEPS, time_lifecycle(&rig, request));
        }
        table.add("bare QEMU", ["first result", "kill"], runtime.block_on(bare.sample(&rig))?);
        let started = pooled.run(|rig| {
            let times = time_lifecycle(rig, &json!({}));
            await_spares(rig, 1);
            times
        });
        table.add("started ahead", LIFECYCLE_STEPS, started);
        Ok(())
    })?;
    rig.assert_clean();

    for kind in ["plain", "started ahead"] {
        table.compare(&format!("{kind}: first result"), "bare QEMU: first result");
    }
    for kind in ["with a volume", "from a snapshot"] {
        for step in ["create", "first result"] {
            table.compare(&format!("{kind}: {step}"), &format!("plain: {step}"));
        }
    }
    println!("\nidle supervisor: {:.1} MiB resident", rig.memory_mib("VmRSS"));

    delete_snapshot(&rig, &snapshot);
    report_snapshots(&rig, count.div_ceil(10));
    Ok(())
}
