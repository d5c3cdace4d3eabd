//! Hosts that join, are drained, go away and come back.

use mayfly_qemu_tests::{Cut, Fleet, assert_contains, succeeded, until};
use serde_json::{Value, json};

use super::{SHORT_LEASE, await_saved, host_of};
use crate::support::json::column;

fn outcomes(receipt: &Value) -> Vec<String> {
    let mut all = column(&receipt["resources"], "outcome");
    all.sort();
    all.dedup();
    all
}

#[test]
fn a_hibernated_sandbox_outlives_its_host_and_a_running_one_is_never_said_to_be_gone() {
    let Some(mut fleet) = Fleet::start(2, &SHORT_LEASE, &[]) else { return };
    let api = fleet.api();
    let first = api.create(json!({"name": "kept", "secret_env": {"TOKEN": "hunter2"}}));
    let second = api.create(json!({}));
    assert_ne!(first.created["host"], second.created["host"]);
    let (doomed, other) = if first.created["host"] == "host-1" { (0, 1) } else { (1, 0) };
    assert_eq!(second.destroy()["host"], Fleet::name_of(other));

    let running = fleet.create_on(doomed, json!({}));
    first.start_counter("/root/log");
    assert_eq!(first.count(), 1);
    first.hibernate();
    await_saved(&fleet, &first.path(""));
    assert_eq!(running.get("").expect(200)["survives_host_loss"], false);
    let lost = format!("/v1/hosts/{}/lost", Fleet::name_of(doomed));
    api.post(&lost, Value::Null).refused(409, "conflict", "reachable");

    fleet.delete_host(doomed);
    assert_eq!(fleet.await_status(doomed, "unreachable")["at_risk"], 1);
    assert_eq!(first.count(), 2);
    assert_eq!(host_of(&first), Fleet::name_of(other));
    assert_eq!(api.sandbox(json!({"id": "kept"})).sh("echo $TOKEN"), "hunter2");

    running.post("/exec", json!({"cmd": "true"})).refused(503, "not_ready", "unreachable since");
    assert_eq!(column(&api.get("/v1/sandboxes").expect(200), "id"), [first.id.clone(), running.id.clone()]);
    let partial = running.delete("").expect(502);
    assert_eq!((&partial["status"], outcomes(&partial)), (&json!("draining"), vec!["failed".into()]));
    assert_eq!(column(&api.get("/v1/audit").expect(200)["unobserved"], "name"), [Fleet::name_of(doomed)]);

    assert_eq!(api.post(&lost, Value::Null).expect(200)["status"], "lost");
    assert_eq!(outcomes(&running.get("/receipt").expect(200)), ["abandoned"]);
    first.destroy();
    fleet.await_clean();
    let objects = fleet.centre.bucket.objects();
    assert!(!objects.is_empty() && objects.iter().all(|path| path.contains("/system/")), "{objects:?}");
}

#[test]
#[ignore = "it waits for leases: run `./dev fleet-tests`"]
fn a_host_that_comes_back_carries_out_destroys_and_one_that_was_declared_lost_cleans_up() {
    let Some(mut fleet) = Fleet::start(2, &SHORT_LEASE, &["--host-label", "rack=a"]) else { return };
    let api = fleet.api();
    fleet.drain(1, true);
    api.create_volume("data", 16);
    let [destroyed, abandoned, moved] = [(); 3].map(|()| api.create(json!({"host_labels": {"rack": "a"}})));
    fleet.drain(1, false);
    moved.start_counter("/root/log");
    moved.hibernate();
    await_saved(&fleet, &moved.path(""));

    fleet.cut(0, Cut::Both);
    fleet.await_status(0, "unreachable");
    destroyed.delete("").refused(502, "draining", "not gone");
    fleet.mend(0);
    let receipt = destroyed.await_receipt();
    assert_eq!((&receipt["reason"], outcomes(&receipt)), (&json!("requested"), vec!["released".into()]));

    fleet.cut(0, Cut::FromHost);
    fleet.await_status(0, "unreachable");
    api.post("/v1/hosts/host-1/lost", Value::Null).expect(200);
    assert_eq!(moved.count(), 1);
    assert_eq!(api.list("/v1/volumes").len(), 0);
    // Even a client that reaches the old host itself cannot wake its stale copy.
    let straight = fleet.straight_to(0, &api.key);
    assert_eq!(straight.post(&moved.path("/wake"), Value::Null).status, 503);

    fleet.mend(0);
    fleet.await_status(0, "ready");
    assert_eq!(straight.list("/v1/sandboxes").len(), 0);
    assert_eq!(fleet.host(0).sh("pgrep -c qemu || [ $? = 1 ]").trim(), "0");
    assert_eq!(outcomes(&abandoned.get("/receipt").expect(200)), ["abandoned"]);
    until("its volume is listed again", || api.list("/v1/volumes").len() == 1);
    assert_eq!((moved.count(), host_of(&moved)), (2, "host-2".into()));
    fleet.await_clean();

    api.delete("/v1/hosts/host-1").refused(409, "conflict", "drain it");
    api.delete("/v1/volumes/data").expect(204);
    fleet.drain(0, true);
    api.delete("/v1/hosts/host-1").expect(204);
    until("it is refused", || fleet.host(0).log().contains("removed from the fleet"));
    fleet.host_mut(0).kill();
    fleet.host_mut(0).serve();
    assert_contains(&fleet.host(0).log(), "or has been removed");
    assert_eq!(column(&api.get("/v1/hosts").expect(200), "name"), ["host-2"]);
}

#[test]
#[ignore = "it fills a bucket: run `./dev fleet-tests`"]
fn a_drain_moves_what_can_hibernate_and_a_snapshot_starts_on_any_host() {
    let Some(fleet) = Fleet::start(2, &[], &[]) else { return };
    let api = fleet.api();
    let mayfly = |arguments: &[&str]| succeeded(&mut fleet.hub.cli(arguments));
    mayfly(&["fleet", "drain", "host-2"]);
    let persistent = api.create(json!({"persistent": true}));
    let passing = api.create(json!({}));
    mayfly(&["fleet", "drain", "host-2", "--off"]);
    persistent.start_counter("/root/log");
    assert_eq!(persistent.count(), 1);

    passing.sh("echo saved >/note");
    let snapshot = passing.post("/snapshots", json!({"name": "noted"})).expect(201);
    let restored = fleet.create_on(1, json!({"from_snapshot": "noted"}));
    assert_eq!(restored.sh("cat /note"), "saved");
    restored.post("/snapshots", json!({"name": "noted"})).refused(409, "conflict", "noted");
    assert_eq!(column(&api.get("/v1/snapshots").expect(200), "id"), [snapshot["id"].as_str().unwrap()]);
    restored.destroy();

    assert_contains(&mayfly(&["fleet", "drain", "host-1"]), "draining");
    until("it runs on the other host", || host_of(&persistent) == "host-2" && persistent.status() == "running");
    assert_eq!(persistent.count(), 2);
    assert_eq!(host_of(&passing), "host-1");
    let pinned = json!({"host_labels": {"host": "host-1"}});
    api.post("/v1/sandboxes", pinned).refused(503, "host_draining", "draining");
    api.post("/v1/sandboxes", json!({"host_labels": {"gpu": "yes"}})).refused(400, "unsupported", "host_labels");

    passing.destroy();
    until("nothing is left on the host", || fleet.straight_to(0, &api.key).list("/v1/snapshots").is_empty());
    api.restore("noted").destroy();
    api.delete("/v1/snapshots/noted").expect(204);
    api.post("/v1/sandboxes", json!({"from_snapshot": "noted"})).expect(404);
    persistent.destroy();
    fleet.await_clean();
    assert!(fleet.centre.bucket.objects().iter().all(|path| path.contains("/system/")));

    api.post("/v1/store/verify", Value::Null).refused(400, "unsupported", "Mayfly-Host");
    mayfly(&["--on-host", "host-2", "store", "verify"]);
    assert_contains(&api.get("/metrics").text, "mayfly_fleet_hosts{status=\"ready\"} 2");
    let stray = fleet.centre.bucket.objects()[0].clone() + "-stray";
    fleet.centre.bucket.write(&stray, vec![1]);
    assert_eq!(column(&api.get("/v1/audit").expect(200)["orphans"], "kind"), ["bucket_object"]);
    assert_eq!(api.post("/v1/audit/repair", Value::Null).expect(200)["clean"], true);
}

#[test]
#[ignore = "it fills a bucket: run `./dev fleet-tests`"]
fn a_host_with_data_joins_and_keeps_it_and_a_bad_token_is_refused() {
    let Some(mut fleet) = Fleet::start(1, &[], &[]) else { return };
    let number = fleet.add_machine();
    fleet.host_mut(number).serve();
    let key = fleet.host(number).api().key;
    let alone = fleet.straight_to(number, &key);
    alone.post("/v1/credits", json!({"amount_micros": 900})).expect(201);
    let sandbox = alone.create(json!({"name": "old", "max_cost_micros": 200}));
    sandbox.sh("echo before >/note");
    let snapshot = sandbox.snapshot();
    let ended = alone.create(json!({})).destroy();
    fleet.host_mut(number).stop();

    let mut flags = fleet.centre.join_flags(&fleet.api());
    flags[3] = flags[3].replace("mfj_", "mfj_0");
    let refused = fleet.host(number).supervisor_command().args(flags).output().unwrap();
    assert_contains(&String::from_utf8_lossy(&refused.stderr), "the token is unknown");

    fleet.join(number);
    let joined = fleet.hub.api_with(&key);
    let org = joined.get("/v1/me").expect(200)["org"].clone();
    assert_eq!(
        (&org["name"], &org["operator"]),
        (&json!(format!("default-{}", fleet.host(number).instance())), &json!(false))
    );
    let sandbox = joined.sandbox(json!({"id": "old"}));
    assert_eq!((sandbox.sh("cat /note"), host_of(&sandbox)), ("before".into(), "host-2".into()));
    assert_eq!(column(&joined.get("/v1/receipts").expect(200), "id"), [ended["id"].as_str().unwrap()]);
    assert_eq!(joined.get("/v1/credits").expect(200), json!({"balance_micros": 700, "reserved_micros": 200}));
    let restored = joined.create(json!({"from_snapshot": snapshot, "host_labels": {"host": "host-1"}}));
    assert_eq!(restored.sh("cat /note"), "before");
    sandbox.destroy();
    assert_eq!(joined.get("/v1/credits").expect(200), json!({"balance_micros": 900, "reserved_micros": 0}));
    assert_eq!(fleet.api().list("/v1/sandboxes").len(), 0);
    fleet.await_clean();
}
