//! No acknowledged commit is lost, whatever dies, and no crash leaves part of a database.

use mayfly_qemu_tests::{Database, Postgres, Rig, until};
use serde_json::{Value, json};

use crate::cleanup::crash_state::crash_at_every_step;
use crate::support::json::column;

/// With the appliance's three power cuts, that makes 50.
const CUTS: usize = 47;

#[test]
#[ignore = "it restarts a database many times: run `./dev postgres-tests`"]
fn pgbench_loses_no_commit_when_the_vmm_the_supervisor_or_the_host_dies_and_branches_are_consistent() {
    let Some(postgres) = Postgres::find() else { return };
    let mut rig = Rig::start(&[]);
    let database = rig.api().create_database(json!({}));
    postgres.prepare_load(&database.url, 1);

    let mut commits = 0;
    for round in 0..CUTS {
        let load = postgres.start_load(&database.url, &rig.scratch, round);
        if round % 8 == 0 {
            let branch = database.branch();
            postgres.assert_consistent(&branch.url);
            assert_eq!(
                postgres.sql(&branch.url, &format!("SELECT count(*) >= 20 FROM commits WHERE round = {round}")),
                "t"
            );
            branch.delete();
        }
        match round % 5 {
            0 | 2 => rig.signal(&rig.vmms()[0], "KILL"),
            1 | 3 => rig.kill(),
            _ => rig.reboot(),
        }
        let acknowledged = load.end();
        if !matches!(round % 5, 0 | 2) {
            rig.serve();
        }
        // Nothing has connected since.
        database.await_status("running");
        postgres.assert_has(&database.url, &acknowledged);
        commits += acknowledged.count();
    }
    eprintln!("{commits} acknowledged commits were found after {CUTS} cuts");
    postgres.assert_consistent(&database.url);
    rig.assert_clean();
}

#[test]
#[ignore = "it restarts a database: run `./dev postgres-tests`"]
fn a_database_waits_out_a_full_disk_and_outlives_an_update_of_its_guest() {
    let Some(postgres) = Postgres::find() else { return };
    let mut rig = Rig::seeded(&["--disk-overcommit", "10"]);
    let disk = rig.use_small_disk(4096);
    rig.serve();
    let database = rig.api().create_database(json!({"storage_mb": 1024}));
    postgres.sql(&database.url, "CREATE UNLOGGED TABLE notes AS SELECT 'kept' AS note");

    disk.fill();
    let write = "CREATE TABLE numbers AS SELECT generate_series(1, 500000)";
    let mut writer = postgres.psql(&database.url, write).spawn().unwrap();
    let actions = || column(&rig.api().get("/v1/events").expect(200), "action");
    until("its guest is stalled", || {
        // The supervisor makes room by emptying its caches.
        disk.fill();
        actions().contains(&"sandbox.stalled".into())
    });
    std::thread::sleep(std::time::Duration::from_secs(8));
    disk.free();
    assert!(writer.wait().unwrap().success());
    assert!(!actions().contains(&"database.restarted".into()));

    // No memory that was saved with the old guest-init could be resumed with this one.
    rig.stop();
    rig.keep_only_databases_template();
    let guest = rig.flags.last().unwrap().clone();
    rig.sh(&format!(
        "cd {guest}; cp --remove-destination $(realpath initramfs) initramfs; truncate --size=+1M initramfs"
    ));
    rig.serve();
    database.await_status("running");
    assert_eq!(postgres.sql(&database.url, "SELECT note, (SELECT count(*) FROM numbers) FROM notes"), "kept|500000");
}

/// Checks that the host has these many databases, each with a volume and a machine, and nothing else.
#[track_caller]
fn assert_has_databases(rig: &Rig, count: usize) {
    until("all else is gone", || {
        column(&rig.api().get("/v1/databases").expect(200), "status") == vec!["running"; count]
    });
    until("no other machine is left", || rig.vmms().len() == count);
    assert_eq!(std::fs::read_dir(rig.data.join("volumes")).unwrap().count(), count);
    rig.assert_clean();
}

/// A slow create answers before its template is baked. The bake's steps would then count as the next operation's.
fn running_database(rig: &Rig, request: Value) -> Database {
    let database = rig.api().create_database(request);
    database.await_status("running");
    database
}

#[test]
#[ignore = "it starts a database for each step: run `./dev crash-tests`"]
fn a_crash_at_any_step_of_a_databases_create_leaves_one_or_none() {
    let Some(postgres) = Postgres::find() else { return };
    let mut rig = Rig::start(&[]);
    running_database(&rig, json!({})).delete();
    let create = |_: &Rig| ("POST", "/v1/databases".into(), json!({"name": "shop"}));
    let among = ["committed.database_plan", "committed.volume_ready", "database_serving", "committed.database_ready"];
    crash_at_every_step(&mut rig, &among, create, |rig, created| {
        let database = rig.api().database(created);
        assert_eq!(postgres.sql(&database.url, "SELECT 1"), "1");
        assert_has_databases(rig, 1);
        database.delete();
    });
    assert_has_databases(&rig, 0);
}

#[test]
#[ignore = "it starts a database for each step: run `./dev crash-tests`"]
fn a_crash_at_any_step_of_a_branch_leaves_one_or_none_and_its_source_whole() {
    let Some(postgres) = Postgres::find() else { return };
    let mut rig = Rig::start(&[]);
    let source = rig.api().create_database(json!({}));
    postgres.sql(&source.url, "CREATE TABLE notes AS SELECT 'kept' AS note");
    let branch = |_: &Rig| ("POST", source.path("/clone"), Value::Null);
    crash_at_every_step(&mut rig, &["flushed", "committed.database_ready"], branch, |rig, created| {
        let branch = rig.api().database(created);
        assert_eq!([&branch, &source].map(|database| postgres.sql(&database.url, "TABLE notes")), ["kept"; 2]);
        assert_has_databases(rig, 2);
        branch.delete();
    });
}

#[test]
#[ignore = "it starts a database for each step: run `./dev crash-tests`"]
fn a_crash_at_any_step_of_a_databases_deletion_leaves_nothing() {
    let mut rig = Rig::start(&[]);
    let delete = |rig: &Rig| {
        let database = running_database(rig, json!({}));
        rig.api().post(&database.path("/backups"), Value::Null).expect(201);
        ("DELETE", database.path(""), Value::Null)
    };
    let among = ["committed.database_deleting", "release.volume", "release.saved_state", "committed.database_deleted"];
    crash_at_every_step(&mut rig, &among, delete, |rig, _| {
        assert_has_databases(rig, 0);
        assert_eq!(rig.api().list("/v1/kept"), [] as [Value; 0]);
    });
}

#[test]
#[ignore = "it starts a database for each step: run `./dev crash-tests`"]
fn a_crash_at_any_step_of_a_sandbox_with_a_role_leaves_no_role() {
    let Some(postgres) = Postgres::find() else { return };
    let mut rig = Rig::start(&[]);
    let database = running_database(&rig, json!({"name": "shop"}));
    let assert_no_role = |rig: &Rig| {
        assert_has_databases(rig, 1);
        assert_eq!(postgres.sql(&database.url, "SELECT count(*) FROM pg_roles WHERE rolname ~ '^s[0-9a-f]+$'"), "0");
    };
    let create = |_: &Rig| ("POST", "/v1/sandboxes".into(), json!({"database": "shop"}));
    crash_at_every_step(&mut rig, &["committed.database_role", "committed.plan"], create, |rig, created| {
        rig.api().sandbox(created).destroy();
        assert_no_role(rig);
    });

    let destroy = |rig: &Rig| {
        let sandbox = rig.api().create(json!({"database": {"name": "shop", "branch": true}}));
        ("DELETE", sandbox.path(""), Value::Null)
    };
    let among = ["release.database_branch", "committed.database_role_dropped"];
    crash_at_every_step(&mut rig, &among, destroy, |rig, _| assert_no_role(rig));
}
