//! Volumes that move between hosts.

use mayfly_qemu_tests::{Cut, Fleet, until};
use serde_json::json;

use super::{await_empty_bucket, host_of};
use crate::support::json::column;

fn names_on(fleet: &Fleet, host: usize) -> Vec<String> {
    column(&fleet.straight_to(host, &fleet.centre.key).get("/v1/volumes").expect(200), "name")
}

fn listed_host(fleet: &Fleet) -> String {
    fleet.centre.sql("SELECT hosts.name FROM things JOIN hosts ON hosts.id = host WHERE kind = 'volume'")
}

fn own_objects(fleet: &Fleet) -> Vec<String> {
    fleet.centre.bucket.objects().into_iter().filter(|path| !path.contains("/system/")).collect()
}

fn count_frozen(fleet: &Fleet) -> String {
    fleet.centre.sql("SELECT count(*) FROM things WHERE kind = 'volume' AND item IS NOT NULL")
}

/// Adds a line to the volume's log from a new sandbox, and gives the log and the sandbox's host.
fn append(fleet: &Fleet, volume: &str, line: &str) -> (String, String) {
    let sandbox = fleet.api().with_volume(volume, false);
    let log = sandbox.sh(&format!("echo {line} >>/mnt/{volume}/log; xargs </mnt/{volume}/log"));
    let host = host_of(&sandbox);
    sandbox.destroy();
    (log, host)
}

#[test]
#[ignore = "it starts a fleet: run `./dev fleet-tests`"]
fn a_drain_moves_a_volume_once_it_is_detached_and_a_move_that_is_cut_short_loses_no_write() {
    let Some(mut fleet) = Fleet::start(2, &[], &["--reconcile-seconds", "1"]) else { return };
    let api = fleet.api();
    fleet.drain(1, true);
    assert_eq!(api.create_volume("data", 64)["survives_host_loss"], false);
    fleet.drain(1, false);
    let writer = api.with_volume("data", false);
    let sum = writer.sh("head -c 20M /dev/urandom >/mnt/data/noise; echo one >/mnt/data/log; md5sum /mnt/data/noise");

    // It is frozen once its writer has gone, and cannot reach the bucket. The end of the drain calls the move off.
    fleet.cut(0, Cut::Bucket);
    fleet.drain(0, true);
    writer.sh("sleep 3; echo two >>/mnt/data/log");
    assert_eq!(count_frozen(&fleet), "0");
    writer.destroy();
    until("it is frozen", || count_frozen(&fleet) == "1");
    let grow = fleet.straight_to(0, &api.key).send("PATCH", "/v1/volumes/data", json!({"size_mb": 128}));
    grow.refused(503, "not_ready", "moving");
    fleet.drain(0, false);
    fleet.mend(0);
    assert_eq!(append(&fleet, "data", "three"), ("one two three".into(), "host-1".into()));

    // The new host dies with the volume half made, and then finds the bucket's copy damaged. The old one gets it back.
    until("the first upload has gone", || own_objects(&fleet).is_empty());
    fleet.cut(1, Cut::Bucket);
    fleet.drain(0, true);
    until("it is handed over", || listed_host(&fleet) == "host-2");
    assert_eq!(column(&api.get("/v1/volumes").expect(200), "name"), ["data"]);
    fleet.host_mut(1).kill();
    fleet.centre.bucket.write(&own_objects(&fleet)[0], vec![1]);
    fleet.drain(0, false);
    fleet.mend(1);
    fleet.host_mut(1).serve();
    until("it is handed back", || listed_host(&fleet) == "host-1");
    assert_eq!(append(&fleet, "data", "back").1, "host-1");

    fleet.drain(0, true);
    assert_eq!(append(&fleet, "data", "four"), ("one two three back four".into(), "host-2".into()));
    assert_eq!(fleet.await_status(0, "ready")["at_risk"], 0);
    until("the old host has removed it", || names_on(&fleet, 0).is_empty());

    fleet.drain(0, false);
    fleet.drain(1, true);
    let reader = api.with_volume("data", true);
    assert_eq!((reader.sh("md5sum /mnt/data/noise"), host_of(&reader)), (sum, "host-1".into()));
    assert_eq!(reader.sh("xargs </mnt/data/log"), "one two three back four");
    reader.destroy();
    await_empty_bucket(&fleet);
}

#[test]
#[ignore = "it starts a fleet: run `./dev fleet-tests`"]
fn a_sandbox_gets_volumes_from_two_hosts_unless_both_are_attached() {
    let Some(fleet) = Fleet::start(2, &[], &[]) else { return };
    let api = fleet.api();
    fleet.drain(1, true);
    api.create_volume("small", 16);
    fleet.drain(1, false);
    append(&fleet, "small", "kept");
    let small_reader = api.with_volume("small", true);
    fleet.drain(0, true);
    api.create_volume("large", 32);
    fleet.drain(0, false);
    api.post("/v1/volumes", json!({"name": "twin", "from_volume": "small"})).expect(201);
    assert_eq!((names_on(&fleet, 0), names_on(&fleet, 1)), (vec!["small".into(), "twin".into()], vec!["large".into()]));

    let both = json!({"volumes": [{"name": "small", "read_only": true}, {"name": "large", "read_only": true}]});
    let large_reader = api.with_volume("large", true);
    api.post("/v1/sandboxes", both.clone()).refused(409, "conflict", "neither can move");
    small_reader.destroy();
    large_reader.destroy();

    let sandbox = api.create(both);
    assert_eq!((sandbox.sh("cat /mnt/small/log"), host_of(&sandbox)), ("kept".into(), "host-2".into()));
    assert_eq!(column(&api.get("/v1/volumes").expect(200), "name"), ["large", "small", "twin"]);
    sandbox.destroy();
    await_empty_bucket(&fleet);
}

#[test]
#[ignore = "it starts a fleet: run `./dev fleet-tests`"]
fn a_drain_waits_for_a_copy_to_be_saved_and_deletes_a_layer_cache_that_has_been_replaced() {
    let Some(fleet) = Fleet::start(2, &[], &[]) else { return };
    let api = fleet.api();
    fleet.drain(1, true);
    api.create_volume("cache", 16);
    api.create_volume("mayfly-build-cache", 16);
    fleet.drain(1, false);
    fleet.straight_to(1, &api.key).create_volume("mayfly-build-cache", 32);
    let job = api.create(json!({"volumes": [{"name": "cache", "copy": true}]}));
    job.sh("echo saved >/mnt/cache/log");

    fleet.drain(0, true);
    until("the old layer cache has gone", || names_on(&fleet, 0) == ["cache"]);
    job.sh("sleep 3");
    job.post("/volumes/cache/save", json!({})).expect(200);
    job.destroy();
    until("the host is empty", || names_on(&fleet, 0).is_empty());
    assert_eq!(append(&fleet, "cache", "more").0, "saved more");
    assert_eq!(api.get("/v1/volumes/mayfly-build-cache").expect(200)["size_mb"], 32);
    await_empty_bucket(&fleet);
}
