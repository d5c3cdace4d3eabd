//! `./dev bench [SAMPLES] [PART...]`: times taken at the client, and reported as ratios. What is compared takes turns, so
//! that a drift in the machine's speed affects both sides alike.
//!
//! Each part is a module with a `report`. The parts use `bare`, `second_rig`, `table` and `measure`.

mod bare;
mod databases;
mod deletion;
mod density;
mod environments;
mod fleet;
mod history;
mod large;
mod measure;
mod memory;
mod paths;
mod podman;
mod profile;
mod release;
mod restore;
mod second_rig;
mod shares;
mod table;
mod throughput;

use anyhow::{Context, Result, ensure};

use crate::measure::serving;

const DEFAULT_SAMPLES: usize = 100;

/// Takes this many samples, and prints the results.
type Report = fn(usize) -> Result<()>;

const PARTS: [(&str, Report); 20] = [
    ("paths", paths::report),
    ("freed", large::report_freed),
    ("pause", large::report_pause),
    ("lazy", large::report_lazy),
    ("restore", restore::report),
    ("profile", profile::report),
    ("podman", podman::report),
    ("density", density::report),
    ("upload", throughput::report_upload),
    ("throughput", throughput::report),
    ("history", history::report),
    ("deletion", deletion::report),
    ("memory", memory::report),
    ("release", release::report),
    ("shares", shares::report),
    ("environments", environments::report),
    ("branch", databases::report_branch),
    ("listener", databases::report_listener),
    ("fleet", fleet::overhead::report),
    ("directory", fleet::directory::report),
];

fn print_machine() -> Result<()> {
    let processors = std::fs::read_to_string("/proc/cpuinfo")?;
    let model = processors.lines().find_map(|line| line.strip_prefix("model name\t: ")).unwrap_or("unknown");
    let readiness = serving(&[]).api().get("/readyz").expect(200);
    println!("accelerator {}; {} x {model}", readiness["accelerator"], std::thread::available_parallelism()?);
    Ok(())
}

fn main() -> Result<()> {
    let mut names: Vec<_> = std::env::args().skip(1).collect();
    let mut count = DEFAULT_SAMPLES;
    if let Some(Ok(given)) = names.first().map(|first| first.parse()) {
        count = given;
        names.remove(0);
    }

    let known = PARTS.map(|(name, _)| name);
    let is_valid = count > 0 && names.iter().all(|name| known.contains(&name.as_str()));
    ensure!(is_valid, "usage: ./dev bench [SAMPLES] [{}]...", known.join("|"));

    print_machine()?;
    for (name, report) in PARTS {
        if names.is_empty() || names.iter().any(|asked| asked == name) {
            println!("\n# {name}");
            report(count).context(name)?;
        }
    }
    Ok(())
}
