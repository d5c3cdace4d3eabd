//! A fleet's address against one of its hosts.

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
pub fn report(count: usize) -> Result<()> {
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
