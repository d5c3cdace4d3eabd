//! A fleet with many hosts and a large directory, against a small one.

use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_qemu_tests::{Api, Fleet};
use serde_json::json;

use crate::measure::time_of;
use crate::simulated_hosts::{HEARTBEAT, SimulatedHosts};
use crate::table::Table;

struct Size {
    hosts: usize,
    sandboxes: usize,
}

const SIZES: [Size; 2] = [Size { hosts: 5, sandboxes: 1000 }, Size { hosts: 500, sandboxes: 100_000 }];
/// How many requests one sample is the mean of. They are many, since a reading of `/metrics` reads the whole directory.
const REQUESTS: usize = 100;
const MOST_SAMPLES: usize = 10;

/// Fills the directory with copies of the one real sandbox's row, spread over the simulated hosts.
fn fill_directory(fleet: &Fleet, sandboxes: usize) {
    fleet.centre.sql(&format!(
        "DELETE FROM things WHERE name LIKE 'copy%'; DELETE FROM claims WHERE session = 0;
         INSERT INTO things (id, org, kind, name, owner, host, created_at_ns, view, receipt)
             SELECT 's' || left(md5(n::text), 24), org, kind, 'copy' || n, owner, ids[n % cardinality(ids) + 1],
                    created_at_ns + n, view, receipt
             FROM things, generate_series(1, {sandboxes}) AS n,
                  (SELECT array_agg(id) AS ids FROM hosts WHERE NOT is_draining) AS simulated;
         INSERT INTO claims SELECT host, 0, created_at_ns, org, id, owner, 1, 512, 4096 FROM things WHERE name LIKE 'copy%'"
    ));
    fleet.centre.sql("VACUUM ANALYZE");
    fleet.centre.sql("CHECKPOINT");
}

/// The sum and the count of one of a control plane's histograms.
struct Reading {
    seconds: f64,
    count: f64,
}

impl Reading {
    fn of(metrics: &str, histogram: &str) -> Result<Self> {
        let figure = |part: &str| {
            let name = format!("mayfly_fleet_{histogram}_seconds_{part} ");
            let text = metrics.lines().find_map(|line| line.strip_prefix(&name));
            anyhow::Ok(text.with_context(|| format!("there is no metric {name}"))?.parse()?)
        };
        Ok(Self { seconds: figure("sum")?, count: figure("count")? })
    }
}

/// Gives the mean of what a histogram takes in during some work.
fn mean_during(api: &Api, histogram: &str, work: impl FnOnce()) -> Result<Duration> {
    let before = Reading::of(&api.get("/metrics").text, histogram)?;
    work();
    let after = Reading::of(&api.get("/metrics").text, histogram)?;
    Ok(Duration::from_secs_f64((after.seconds - before.seconds) / (after.count - before.count)))
}

/// Each request is refused in the end, since a simulated host has no listener.
fn measure(fleet: &Fleet, name: &str, count: usize) -> Result<Table> {
    let api = fleet.centre.control_plane(0);
    let ids = fleet.centre.sql("SELECT id FROM things WHERE name LIKE 'copy%' ORDER BY random() LIMIT 2000");
    let mut ids = ids.lines().cycle();
    Table::of(count, |table| {
        let placing = mean_during(&api, "placement", || {
            for _ in 0..REQUESTS {
                api.post("/v1/sandboxes", json!({})).refused(503, "not_ready", "cannot be reached");
            }
        })?;
        let finding = mean_during(&api, "lookup", || {
            for id in ids.by_ref().take(REQUESTS) {
                api.get(&format!("/v1/sandboxes/{id}/metrics")).refused(503, "not_ready", "cannot be reached");
            }
        })?;
        let page = time_of(|| api.get("/v1/sandboxes?limit=100").expect(200));
        let hosts = time_of(|| api.get("/v1/hosts").expect(200));
        let steps = ["placing", "finding", "a page", "all hosts"];
        table.add(name, steps, [placing, finding, page, hosts]);
        Ok(())
    })
}

pub fn report(count: usize) -> Result<()> {
    let mut fleet = Fleet::start(1, &["--lease-seconds", "600"], &[]).context("it needs a fleet's programs")?;
    // The default of 128 MB is less than the large directory.
    fleet.centre.sql("ALTER SYSTEM SET shared_buffers = '1GB'");
    fleet.centre.stop_postgres();
    fleet.centre.start_postgres();
    fleet.await_status(0, "ready");
    fleet.api().create(json!({"ttl_seconds": 36_000}));
    let mut simulated = SimulatedHosts::new(&fleet)?;
    fleet.drain(0, true);

    let mut all = Table::default();
    for size in &SIZES {
        simulated.grow_to(size.hosts)?;
        fill_directory(&fleet, size.sandboxes);
        for (state, is_silent) in [("silent", true), ("with heartbeats", false)] {
            simulated.set_silent(is_silent);
            all = all.and(measure(&fleet, &format!("{} hosts, {state}", size.hosts), count.min(MOST_SAMPLES))?);
        }
    }
    for series in ["silent: placing", "silent: finding", "with heartbeats: placing", "with heartbeats: finding"] {
        all.compare(&format!("500 hosts, {series}"), &format!("5 hosts, {series}"));
    }

    let rate = simulated.greatest_rate()?;
    println!(
        "at most {rate:.0} exchanges a second, which are the heartbeats of {:.0} hosts",
        rate * HEARTBEAT.as_secs_f64()
    );
    Ok(())
}
