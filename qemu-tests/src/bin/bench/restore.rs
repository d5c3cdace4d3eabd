//! Creates beside a bare restore, with a volume and from a snapshot; then snapshots at two sizes of memory.

use std::time::Instant;

use anyhow::Result;
use mayfly_qemu_tests::Rig;
use serde_json::{Value, json};

use crate::bare::Bare;
use crate::{Table, await_spares, runtime, sample, serving};

/// A new sandbox writes 10 MiB that cannot be compressed, and is saved.
fn snapshot(rig: &Rig, memory_mb: u64) -> Value {
    let sandbox = rig.api().create(json!({"memory_mb": memory_mb}));
    sandbox.sh("head -c 10M /dev/urandom >/file");
    let began = Instant::now();
    let mut snapshot = sandbox.post("/snapshots", Value::Null).expect(201);
    snapshot["total_ms"] = (began.elapsed().as_millis() as u64).into();
    sandbox.destroy();
    snapshot
}

fn report_snapshots(rig: &Rig, count: usize) {
    let sizes = [512, 2048];
    let taken = |memory_mb| {
        let snapshot = snapshot(rig, memory_mb);
        rig.api().delete(&format!("/v1/snapshots/{}", snapshot["id"].as_str().unwrap_or_default())).expect(204);
        snapshot
    };
    let rounds: Vec<_> = (0..count).map(|_| sizes.map(taken)).collect();
    println!("\n{:<36}{:>10}{:>10}", format!("snapshot of 10 MiB, median of {count}"), "512 MiB", "2048 MiB");
    for (name, field, unit) in
        [("stored, MiB", "size_bytes", 1048576.0), ("pause, ms", "pause_ms", 1.0), ("whole call, ms", "total_ms", 1.0)]
    {
        let [small, large] = [0, 1].map(|size| {
            let mut figures: Vec<_> = rounds.iter().filter_map(|round| round[size][field].as_u64()).collect();
            figures.sort();
            figures[count / 2] as f64 / unit
        });
        println!("{name:<36}{small:>10.1}{large:>10.1}{:>9.2}x", large / small);
    }
}

pub fn report(count: usize) -> Result<()> {
    let rig = serving(&[]);
    let runtime = runtime()?;
    let bare = Bare::new(&rig)?;
    let ahead = crate::Beside::new(|| serving(&["--pool", "started", "--pool-size", "1"]));
    println!("{}", mayfly_vmm::Driver::version(&bare.qemu));
    rig.api().create_volume("data", 1024);
    let saved = snapshot(&rig, 512)["id"].clone();
    let kinds = [
        ("plain", json!({})),
        ("with a volume", json!({"volumes": [{"name": "data"}]})),
        ("from a snapshot", json!({"from_snapshot": saved})),
    ];
    let steps = ["create", "first result", "destroy"];
    let table = Table::of(count, |table| {
        for (kind, request) in &kinds {
            table.add(kind, steps, sample(&rig, request));
        }
        table.add("bare QEMU", ["first result", "kill"], runtime.block_on(bare.sample(&rig))?);
        let started = ahead.run(|rig| {
            let times = sample(rig, &json!({}));
            await_spares(rig, 1);
            times
        });
        table.add("started ahead", steps, started);
        Ok(())
    })?;
    rig.assert_clean();
    for kind in ["plain", "started ahead"] {
        table.compare(&format!("{kind}: first result"), "bare QEMU: first result");
    }
    for kind in ["with a volume", "from a snapshot"] {
        steps[..2].iter().for_each(|step| table.compare(&format!("{kind}: {step}"), &format!("plain: {step}")));
    }
    println!("\nidle supervisor: {:.1} MiB resident", rig.memory_mib("VmRSS"));
    rig.api().delete(&format!("/v1/snapshots/{}", saved.as_str().unwrap_or_default())).expect(204);
    report_snapshots(&rig, count.div_ceil(10));
    Ok(())
}
