//! A branch of a 1 GiB database against a restore of a snapshot, and the listener against a forwarded port.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_qemu_tests::{Database, Owned, Postgres, Rig, Sandbox, eventually, succeeded};
use serde_json::json;

use crate::measure::{DEFAULTS, time_lifecycle, timed};
use crate::table::Table;

/// pgbench's tables then take just over 1 GiB.
const SCALE: u64 = 70;
const MOST_SAMPLES: usize = 10;
const QUERY: &str = "SELECT abalance FROM pgbench_accounts WHERE aid = 1";
const FORWARDED_URL: &str = "postgresql://mayfly@127.0.0.1:15432/main?sslmode=disable";
const TRANSACTIONS: &str = "--transactions=250";
/// How long the pools get to be refilled before something is timed.
const REST: Duration = Duration::from_secs(8);

/// Starts a supervisor with default settings, on a filesystem that has reflinks.
fn serving_on_xfs() -> Rig {
    let mut rig = Rig::empty(&DEFAULTS);
    rig.keep_only_databases_template();
    let Rig { data, scratch, .. } = &rig;
    rig.sh(&format!("cd {scratch:?}; truncate --size=64G xfs; mkfs.xfs -q xfs; mount -o loop xfs {data:?}"));
    rig.serve();
    rig
}

/// Starts PostgreSQL by hand in an ordinary sandbox, with the settings of a database, and forwards its port.
fn by_hand(rig: &Rig, postgres: &Postgres, scale: u64) -> (Sandbox, Owned) {
    rig.api().create_volume("by-hand", 4096);
    let volumes = json!([{"name": "by-hand", "path": "/var/lib/postgresql"}]);
    let sandbox = rig.api().create(json!({"template": "postgresql", "ttl_seconds": 36_000, "volumes": volumes}));
    let serve = "mayfly-postgresql serve --shared-buffers=256MB --max-wal-size=1024MB --max-connections=120";
    sandbox.spawn(json!({"cmd": serve, "user": "postgres"}));
    let forward =
        Owned::start(rig.cli(&["port-forward", &sandbox.id, "15432:5432"]).stdout(Stdio::null()).stderr(Stdio::null()));
    eventually("PostgreSQL answers", || postgres.try_sql(FORWARDED_URL, "SELECT 1"));
    postgres.prepare_load(FORWARDED_URL, scale);
    (sandbox, forward)
}

fn time_branch(postgres: &Postgres, source: &Database) -> Duration {
    let (branch, time) = timed(|| {
        let branch = source.branch();
        postgres.sql(&branch.url, QUERY);
        branch
    });
    branch.delete();
    time
}

fn time_restore_with_postgres(rig: &Rig, snapshot: &str) -> Duration {
    let (restored, time) = timed(|| {
        let restored = rig.api().restore(snapshot);
        restored.sh(&format!("/usr/lib/postgresql/17/bin/psql -X -h 127.0.0.1 -U mayfly main -c '{QUERY}'"));
        restored
    });
    restored.destroy();
    time
}

pub fn report_branch(count: usize) -> Result<()> {
    let postgres = Postgres::find().context("it needs PostgreSQL's programs")?;
    let rig = serving_on_xfs();
    let source = rig.api().create_database(json!({"always_on": true}));
    postgres.prepare_load(&source.url, SCALE);
    println!("the database has {}", postgres.sql(&source.url, "SELECT pg_size_pretty(pg_database_size('main'))"));

    let (sandbox, _forward) = by_hand(&rig, &postgres, 1);
    let with_postgres = sandbox.snapshot();
    sandbox.destroy();
    let sandbox = rig.create();
    let plain = json!({"from_snapshot": sandbox.snapshot()});
    sandbox.destroy();

    let table = Table::of(count.min(MOST_SAMPLES), |table| {
        std::thread::sleep(REST);
        postgres.sql(&source.url, "UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid <= 1000");
        table.add("branch", ["first query"], [time_branch(&postgres, &source)]);
        std::thread::sleep(REST);
        table.add("snapshot with PostgreSQL", ["first query"], [time_restore_with_postgres(&rig, &with_postgres)]);
        std::thread::sleep(REST / 4);
        let [_, first_result, _] = time_lifecycle(&rig, &plain);
        table.add("snapshot of base", ["first result"], [first_result]);
        Ok(())
    })?;
    table.compare("branch: first query", "snapshot with PostgreSQL: first query");
    table.compare("branch: first query", "snapshot of base: first result");
    Ok(())
}

pub fn report_listener(count: usize) -> Result<()> {
    let postgres = Postgres::find().context("it needs PostgreSQL's programs")?;
    let rig = serving_on_xfs();
    let database = rig.api().create_database(json!({"always_on": true}));
    postgres.prepare_load(&database.url, 4);
    let _by_hand = by_hand(&rig, &postgres, 4);

    let time = |url: &str, script: &str| {
        let mut pgbench = postgres.command("pgbench");
        pgbench.args([url, "--no-vacuum", "--client=4", TRANSACTIONS, "--builtin", script]);
        timed(|| succeeded(&mut pgbench)).1
    };
    let scripts = ["tpcb-like", "select-only"];
    let table = Table::of(count.min(MOST_SAMPLES), |table| {
        table.add("listener, with TLS", scripts, scripts.map(|script| time(&database.url, script)));
        table.add("forwarded port", scripts, scripts.map(|script| time(FORWARDED_URL, script)));
        Ok(())
    })?;
    // These are times for the same work, so each ratio is the listener's share of the forwarded port's rate.
    for script in scripts {
        table.compare(&format!("forwarded port: {script}"), &format!("listener, with TLS: {script}"));
    }
    Ok(())
}
