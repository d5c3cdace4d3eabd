//! Guests that resume on another host before their memory has arrived there.

use mayfly_qemu_tests::{Cut, Fleet, until};
use serde_json::{Value, json};

use super::{await_empty_bucket, await_saved, host_of};

const HELD_MIB: u64 = 260;

#[test]
#[ignore = "it moves a large guest twice: run `./dev fleet-tests`"]
fn a_large_guest_resumes_early_on_another_host_and_keeps_its_memory_through_a_crash_and_a_deletion() {
    let Some(mut fleet) = Fleet::start(3, &[], &["--reconcile-seconds", "1"]) else { return };
    let api = fleet.api();
    fleet.drain(1, true);
    fleet.drain(2, true);
    let sandbox = api.create(json!({"ttl_seconds": 3600}));
    sandbox.hold_memory(HELD_MIB);
    sandbox.hibernate();
    await_saved(&fleet, &sandbox.path(""));

    fleet.drain(1, false);
    fleet.drain(0, true);
    assert_eq!(sandbox.sh("echo early"), "early");
    fleet.cut(1, Cut::Bucket);
    assert_eq!(host_of(&sandbox), "host-2");
    let fetched = fleet.bytes_received(1);
    assert!(fetched < (HELD_MIB << 20) / 2, "{fetched}");
    fleet.host_mut(1).kill();
    fleet.mend(1);
    fleet.host_mut(1).serve();
    fleet.await_status(1, "ready");
    assert!(sandbox.holds_its_memory());

    // The clone's loan keeps the chunks of the snapshot, which its own host deletes meanwhile.
    let snapshot = sandbox.snapshot();
    let path = format!("/v1/snapshots/{snapshot}");
    await_saved(&fleet, &path);
    fleet.drain(2, false);
    let clone = fleet.create_on(2, json!({"from_snapshot": snapshot}));
    fleet.cut(2, Cut::Bucket);
    assert!(fleet.bytes_received(2) < (HELD_MIB << 20) / 2);
    api.delete(&path).expect(204);
    sandbox.destroy();
    fleet.mend(2);
    assert!(clone.holds_its_memory());
    clone.destroy();

    until("the copy has gone", || fleet.straight_to(2, &api.key).list("/v1/snapshots") == Vec::<Value>::new());
    await_empty_bucket(&fleet);
    assert_eq!(fleet.centre.sql("SELECT count(*) FROM saved"), "0");
}
