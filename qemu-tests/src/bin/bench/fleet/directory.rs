//! A fleet with many hosts and a large directory, against a small one.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_qemu_tests::{Api, Fleet};
use serde_json::json;

use super::simulated_hosts::{HEARTBEAT, SimulatedHosts};
use crate::measure::time_of;
use crate::table::Table;

struct Size {
    hosts: usize,
    sandboxes: usize,
}

const SMALL: Size = Size { hosts: 5, sandboxes: 1000 };
const LARGE: Size = Size { hosts: 500, sandboxes: 100_000 };
/// How many requests one sample is the mean of. They are many, since a reading of `/metrics` reads the whole directory.
const REQUESTS: usize = 100;
/// With this many, there is a round that does not count. The fleets may still be starting during that.
const LEAST_SAMPLES: usize = 10;
const MOST_SAMPLES: usize = 30;
const STEPS: [&str; 4] = ["placing", "finding", "a page", "all hosts"];

/// The time of each of [`STEPS`].
type Sample = [Duration; 4];

/// The heartbeats share this machine's processors with what is measured, so each turn has a sample without them too.
struct Turn {
    silent: Sample,
    with_heartbeats: Sample,
}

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

/// A fleet of one size. Its hosts are silent between its turns, so that they take no time from the other fleet.
struct Trial {
    simulated: SimulatedHosts,
    fleet: Fleet,
}

impl Trial {
    /// Moves the calling thread into the fleet's network namespace.
    fn start(size: &Size) -> Result<Self> {
        let mut fleet = Fleet::start(1, &["--lease-seconds", "600"], &[]).context("it needs a fleet's programs")?;
        // The default of 128 MB is less than the large directory.
        fleet.centre.sql("ALTER SYSTEM SET shared_buffers = '1GB'");
        fleet.centre.stop_postgres();
        fleet.centre.start_postgres();
        fleet.await_status(0, "ready");
        fleet.api().create(json!({"ttl_seconds": 36_000}));

        let mut simulated = SimulatedHosts::new(&fleet)?;
        fleet.drain(0, true);
        simulated.grow_to(size.hosts)?;
        simulated.set_silent(true);
        fill_directory(&fleet, size.sandboxes);
        Ok(Self { simulated, fleet })
    }

    /// Each create and each call to a sandbox is refused in the end, since a simulated host has no listener.
    fn sample(&self) -> Result<Sample> {
        let api = self.fleet.centre.control_plane(0);
        let some = format!("SELECT id FROM things WHERE name LIKE 'copy%' ORDER BY random() LIMIT {REQUESTS}");
        let ids = self.fleet.centre.sql(&some);
        let placing = mean_during(&api, "placement", || {
            for _ in 0..REQUESTS {
                api.post("/v1/sandboxes", json!({})).refused(503, "not_ready", "cannot be reached");
            }
        })?;
        let finding = mean_during(&api, "lookup", || {
            for id in ids.lines() {
                api.get(&format!("/v1/sandboxes/{id}/metrics")).refused(503, "not_ready", "cannot be reached");
            }
        })?;
        let page = time_of(|| api.get("/v1/sandboxes?limit=100").expect(200));
        let hosts = time_of(|| api.get("/v1/hosts").expect(200));
        Ok([placing, finding, page, hosts])
    }

    fn take_turn(&self) -> Result<Turn> {
        let silent = self.sample()?;
        self.simulated.set_silent(false);
        let with_heartbeats = self.sample()?;
        self.simulated.set_silent(true);
        Ok(Turn { silent, with_heartbeats })
    }
}

/// Takes each turn that it is given. Afterwards the largest fleet finds its greatest rate of exchanges.
fn take_turns(size: &Size, turns: Receiver<()>, samples: Sender<Turn>) -> Result<()> {
    let mut trial = Trial::start(size)?;
    for () in turns {
        samples.send(trial.take_turn()?)?;
    }
    if size.hosts == LARGE.hosts {
        trial.simulated.set_silent(false);
        let rate = trial.simulated.greatest_rate()?;
        let hosts = rate * HEARTBEAT.as_secs_f64();
        println!("at most {rate:.0} exchanges a second, which are the heartbeats of {hosts:.0} hosts");
    }
    Ok(())
}

/// The thread of one fleet.
struct Runner {
    name: String,
    turns: Sender<()>,
    samples: Receiver<Turn>,
    thread: JoinHandle<Result<()>>,
}

impl Runner {
    fn start(size: Size) -> Self {
        let (turns, awaited_turns) = channel();
        let (taken_samples, samples) = channel();
        let name = format!("{} hosts", size.hosts);
        Self {
            name,
            turns,
            samples,
            thread: std::thread::spawn(move || take_turns(&size, awaited_turns, taken_samples)),
        }
    }

    fn finish(self) -> Result<()> {
        drop(self.turns);
        self.thread.join().ok().context("a fleet's thread has panicked")?
    }
}

pub fn report(count: usize) -> Result<()> {
    let runners = [SMALL, LARGE].map(Runner::start);
    let table = Table::of(count.clamp(LEAST_SAMPLES, MOST_SAMPLES), |table| {
        for runner in &runners {
            runner.turns.send(())?;
            let turn = runner.samples.recv()?;
            table.add(&format!("{}, silent", runner.name), STEPS, turn.silent);
            table.add(&format!("{}, with heartbeats", runner.name), STEPS, turn.with_heartbeats);
        }
        Ok(())
    });
    for runner in runners {
        runner.finish()?;
    }
    let table = table?;
    for series in ["silent: placing", "silent: finding", "with heartbeats: placing", "with heartbeats: finding"] {
        table.compare(&format!("500 hosts, {series}"), &format!("5 hosts, {series}"));
    }
    Ok(())
}
