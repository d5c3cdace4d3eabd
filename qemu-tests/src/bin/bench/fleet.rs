//! A fleet's address against one of its hosts, and a large directory against a small one.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mayfly_qemu_tests::{Api, Fleet, until};
use serde_json::json;

use crate::measure::{DEFAULTS, POOL_SIZE, SCRIPT, time_of};
use crate::table::Table;

/// How long the host gets to tell the fleet of a refill before something is timed.
const REST: Duration = Duration::from_millis(400);

fn time_lifecycle(api: &Api) -> [Duration; 3] {
    let began = Instant::now();
    let sandbox = api.create(json!({}));
    sandbox.sh(SCRIPT);
    let first_result = began.elapsed();
    std::thread::sleep(REST);
    let exec = time_of(|| sandbox.sh(SCRIPT));
    [first_result, exec, time_of(|| sandbox.destroy())]
}

/// Compares the fleet's address with the own listener of its one host, and with a host that has joined no fleet.
pub fn report_overhead(count: usize) -> Result<()> {
    let mut fleet = Fleet::start(1, &[], &DEFAULTS).context("it needs a fleet's programs")?;
    let lone = fleet.add_machine();
    fleet.host_mut(lone).serve();
    let hosts = [fleet.straight_to(0, &fleet.centre.key), fleet.straight_to(lone, &fleet.host(lone).api().key)];
    let ways = [
        ("through the fleet", fleet.api()),
        ("straight to its host", hosts[0].clone()),
        ("a host alone", hosts[1].clone()),
    ];
    for (_, api) in &ways {
        for _ in 0..POOL_SIZE {
            time_lifecycle(api);
        }
    }

    let steps = ["first result", "exec", "destroy"];
    let table = Table::of(count, |table| {
        for (way, api) in &ways {
            until("each host has a spare", || {
                hosts.iter().all(|host| !host.get("/metrics").text.contains("mayfly_spares 0\n"))
            });
            std::thread::sleep(2 * REST);
            table.add(way, steps, time_lifecycle(api));
        }
        Ok(())
    })?;
    for step in steps {
        for against in ["straight to its host", "a host alone"] {
            table.compare(&format!("through the fleet: {step}"), &format!("{against}: {step}"));
        }
    }
    Ok(())
}

/// Fills the directory with copies of the one real host's row and of its sandbox's. No copy of a host answers.
fn simulate(fleet: &Fleet, hosts: usize, sandboxes: usize) {
    fleet.centre.sql(&format!(
        "DELETE FROM things WHERE host LIKE 'copy%'; DELETE FROM claims WHERE host LIKE 'copy%'; DELETE FROM hosts WHERE id LIKE 'copy%';
         INSERT INTO hosts (id, name, public_key, address, labels, report, lease_until, joined_at)
             SELECT 'copy' || n, 'copy' || n, int8send(n), '127.0.0.1:9', labels, report, 'infinity', joined_at + n
             FROM hosts, generate_series(1, {hosts}) AS n;
         INSERT INTO things (id, org, kind, owner, host, created_at_ns, view, receipt)
             SELECT 's' || left(md5(n::text), 24), org, kind, owner, 'copy' || n % {hosts} + 1, created_at_ns + n, view, receipt
             FROM things, generate_series(1, {sandboxes}) AS n;
         INSERT INTO claims SELECT host, 0, created_at_ns, org, id, owner, 1, 512, 4096 FROM things WHERE host LIKE 'copy%';
         ANALYZE"
    ));
}

/// Gives the mean of what one of a control plane's histograms takes in during some work.
fn mean_during(api: &Api, histogram: &str, work: impl FnOnce()) -> Duration {
    let read = || {
        let text = api.get("/metrics").text;
        ["sum", "count"].map(|part| {
            let figure =
                text.lines().find_map(|line| line.strip_prefix(&format!("mayfly_fleet_{histogram}_seconds_{part} ")));
            figure.and_then(|figure| figure.parse::<f64>().ok()).unwrap_or_default()
        })
    };
    let [sum_before, count_before] = read();
    work();
    let [sum, count] = read();
    Duration::from_secs_f64((sum - sum_before) / (count - count_before))
}

pub fn report_directory(count: usize) -> Result<()> {
    const SIZES: [(usize, usize); 2] = [(5, 1000), (500, 100_000)];
    let fleet = Fleet::start(1, &[], &[]).context("it needs a fleet's programs")?;
    let api = fleet.centre.control_plane(0);
    api.create(json!({"ttl_seconds": 36_000}));
    api.send("PUT", "/v1/hosts/host-1/drain", json!({"draining": true})).expect(200);

    let steps = ["placing", "finding"];
    let table = Table::of(count.min(2), |table| {
        for (hosts, sandboxes) in SIZES {
            simulate(&fleet, hosts, sandboxes);
            let ids = fleet.centre.sql("SELECT id FROM things WHERE host LIKE 'copy%' ORDER BY random() LIMIT 300");
            let place = || (0..100).for_each(|_| assert_eq!(api.post("/v1/sandboxes", json!({})).status, 503));
            let find =
                || ids.lines().for_each(|id| assert_eq!(api.get(&format!("/v1/sandboxes/{id}/metrics")).status, 503));
            table.add(
                &format!("{hosts} hosts"),
                steps,
                [mean_during(&api, "placement", place), mean_during(&api, "lookup", find)],
            );
        }
        Ok(())
    })?;
    for step in steps {
        table.compare(&format!("500 hosts: {step}"), &format!("5 hosts: {step}"));
    }
    Ok(())
}
