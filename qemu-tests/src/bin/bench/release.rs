//! This build beside another, such as a release: each with its own supervisor, kernel, guest-init and root.

use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use mayfly_qemu_tests::{Rig, program};
use serde_json::json;

use crate::measure::{LIFECYCLE_STEPS, await_spares, time_lifecycle};
use crate::second_rig::SecondRig;
use crate::table::Table;

/// Names the directory of the other build's programs.
const OTHER_BUILD: &str = "MAYFLY_BENCH_OTHER";

/// Serves `base` alone from the programs in a directory, so that no other template is baked meanwhile.
fn serve(programs: PathBuf, pool: &'static str) -> SecondRig {
    SecondRig::start(move || {
        let mut rig = Rig::empty(&["--pool", pool, "--pool-size", "1"]);
        for name in ["kernel", "initramfs", "base.erofs"] {
            symlink(programs.join("guest").join(name), rig.scratch.join(name)).expect("the scratch directory is new");
        }
        rig.flags.extend(["--guest-dir".into(), rig.scratch.display().to_string()]);
        rig.programs = Some(programs);
        rig.serve();
        rig.create().destroy();
        rig
    })
}

fn sample(rig: &mut Rig) -> [Duration; 3] {
    let times = time_lifecycle(rig, &json!({}));
    if !rig.flags.iter().any(|flag| flag == "off") {
        await_spares(rig, 1);
    }
    times
}

/// Bakes a size that has no bake yet, and tells what that took and what the guest starts with.
fn describe_boot(rig: &mut Rig) -> String {
    let sandbox = rig.api().create(json!({"disk_mb": 4000}));
    let available = sandbox.sh("awk '/MemAvailable/ { print int($2 / 1024) }' /proc/meminfo");
    sandbox.destroy();
    format!("a bake takes {} ms, and programs have {available} of 512 MiB", sandbox.created["boot_ms"])
}

pub fn report(count: usize) -> Result<()> {
    let Some(other_programs) = std::env::var_os(OTHER_BUILD) else {
        println!("skipped: {OTHER_BUILD} does not name the directory of another build's programs");
        return Ok(());
    };
    let other_programs = std::fs::canonicalize(other_programs)?;

    for pool in ["off", "warm"] {
        println!("\npool {pool}");
        let this = serve(program("mayflyd").with_file_name(""), pool);
        let other = serve(other_programs.clone(), pool);
        let table = Table::of(count, |table| {
            table.add("this build", LIFECYCLE_STEPS, this.run(sample));
            table.add("the other", LIFECYCLE_STEPS, other.run(sample));
            Ok(())
        })?;
        table.compare("this build: first result", "the other: first result");
        if pool == "off" {
            println!("this build: {}\nthe other: {}", this.run(describe_boot), other.run(describe_boot));
        }
    }
    Ok(())
}
