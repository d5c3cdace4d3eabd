//! Restores that start before their memory has been fetched or unpacked.

use std::sync::mpsc;
use std::time::Duration;

use mayfly_qemu_tests::{Bucket, Rig, Sandbox, until};
use serde_json::{Value, json};

use crate::support::faults::{arm_crash, assert_holds_only, steps_of};
use crate::support::hosts::{rig_with_bucket, tier_now};
use crate::support::json::column;

const HELD_MIB: u64 = 260;
const ARRIVED: &str = "all of the guest's memory has arrived";

fn holding(rig: &Rig) -> Sandbox {
    let sandbox = rig.api().create(json!({"ttl_seconds": 3600}));
    sandbox.hold_memory(HELD_MIB);
    sandbox
}

fn send_to_bucket(rig: &Rig, sandbox: &Sandbox) {
    sandbox.hibernate();
    tier_now(rig);
}

fn await_arrival(rig: &Rig, bucket: &Bucket) {
    let is_unfinished = || rig.census().files.iter().any(|path| path.ends_with("partial.json"));
    until("all has arrived, and the pack is gone", || !is_unfinished() && bucket.objects().is_empty());
}

#[test]
fn a_large_guest_wakes_before_it_is_unpacked_outlives_the_supervisor_and_has_its_pager_on_the_receipt() {
    let mut rig = Rig::start(&[]);
    let first_size = rig.stored_files();
    let sandbox = holding(&rig);
    sandbox.hibernate();
    assert_eq!(sandbox.sh("echo early"), "early");
    rig.kill();
    assert!(!rig.log().contains(ARRIVED));
    rig.serve();
    assert!(sandbox.holds_its_memory());
    rig.assert_clean();

    sandbox.hibernate();
    assert!(sandbox.holds_its_memory());
    let kinds = column(&sandbox.destroy()["resources"], "kind");
    assert_eq!(kinds.iter().filter(|kind| *kind == "vmm").count(), 5, "{kinds:?}");
    assert_eq!(rig.stored_files(), first_size);
    rig.assert_no_machines();
}

#[test]
#[ignore = "it moves a large guest: run `./dev slow-tests`"]
fn a_guest_from_the_bucket_starts_early_and_waits_out_a_dead_bucket_and_a_dead_supervisor() {
    let Some((mut rig, bucket)) = rig_with_bucket(&["--reconcile-seconds", "1"]) else { return };
    let first_size = rig.stored_files();
    let sandbox = holding(&rig);
    send_to_bucket(&rig, &sandbox);

    let fetched = bucket.bytes_sent_during(&rig, || assert_eq!(sandbox.sh("echo early"), "early"));
    bucket.set_reachable(&rig, false);
    assert!(fetched < (HELD_MIB << 20) / 2, "{fetched}");
    assert!(!rig.log().contains(ARRIVED));
    sandbox.post("/snapshots", Value::Null).refused(502, "bucket_failed", "still only in the bucket");
    rig.kill();
    // A VMM whose main thread waits for a page answers nothing.
    rig.signal(&rig.vmms()[0], "STOP");
    rig.serve();
    assert_eq!(sandbox.get("").expect(200)["status"], "running");
    rig.signal(&rig.vmms()[0], "CONT");

    let (answer, answered) = mpsc::channel();
    let reader = sandbox.clone();
    std::thread::spawn(move || answer.send(reader.holds_its_memory()));
    assert!(answered.recv_timeout(Duration::from_secs(3)).is_err());
    bucket.set_reachable(&rig, true);
    assert!(answered.recv().unwrap());
    await_arrival(&rig, &bucket);
    rig.assert_clean();

    sandbox.hibernate();
    assert!(sandbox.holds_its_memory());
    sandbox.destroy();
    assert_eq!(rig.stored_files(), first_size);
    rig.assert_no_machines();
}

#[test]
#[ignore = "it moves a large guest several times: run `./dev slow-tests`"]
fn a_lazy_restore_keeps_its_snapshots_pack_reads_nothing_altered_and_can_be_destroyed_while_it_waits() {
    let Some((rig, bucket)) = rig_with_bucket(&["--reconcile-seconds", "1", "--image-cache-mb", "0"]) else { return };
    let api = rig.api();
    let source = holding(&rig);
    let snapshot = source.snapshot();
    source.destroy();
    tier_now(&rig);

    let clone = api.restore(&snapshot);
    assert!(clone.holds_its_memory());
    await_arrival(&rig, &bucket);
    clone.destroy();
    tier_now(&rig);

    // The guest has no other use for a part in the middle, which is full of the program's memory.
    let objects = bucket.objects();
    let object = &objects[objects.len() / 2];
    let sound = bucket.read(object);
    let clone = api.restore(&snapshot);
    bucket.write(object, sound.iter().map(|byte| !byte).collect());
    api.delete(&format!("/v1/snapshots/{snapshot}")).refused(502, "draining", "still being restored");
    let (answer, answered) = mpsc::channel();
    let reader = clone.clone();
    std::thread::spawn(move || answer.send(reader.holds_its_memory()));
    until("it has met the altered part", || rig.log().contains("may be waiting for its memory: the bucket failed"));
    assert!(answered.try_recv().is_err());
    bucket.write(object, sound);
    assert!(answered.recv().unwrap());
    await_arrival(&rig, &bucket);

    send_to_bucket(&rig, &clone);
    // Starting a command may need a page from the bucket, so the outage comes second.
    clone.sh("true");
    clone.spawn(json!({"cmd": "echo >/run/check"}));
    bucket.set_reachable(&rig, false);
    clone.delete("").refused(502, "draining", "remote_object");
    rig.assert_no_machines();
    bucket.set_reachable(&rig, true);
    clone.await_receipt();
    // With no cache, the unpacked images of the built-in templates come and go.
    let has_only_built_in = || rig.stored_files().iter().all(|(path, _)| path.starts_with("store/system/"));
    until("the store has nothing of it", || has_only_built_in() && bucket.objects().is_empty());
    rig.assert_clean();
}

#[test]
#[ignore = "it moves a large guest for each step: run `./dev crash-tests`"]
fn a_crash_at_any_step_of_a_lazy_wake_loses_no_memory_and_leaves_no_pack() {
    let Some((mut rig, bucket)) = rig_with_bucket(&["--reconcile-seconds", "1"]) else { return };
    let sandbox = holding(&rig);
    send_to_bucket(&rig, &sandbox);
    let mut steps = steps_of(&rig, || {
        sandbox.post("/wake", Value::Null).expect(200);
        await_arrival(&rig, &bucket);
    });
    let mut seen = std::collections::BTreeSet::new();
    steps.retain(|step| seen.insert(step.clone()));
    // The others are those of any wake.
    steps.retain(|step| {
        ["download", "pager", "vmm", "awake", "fetched", "remote_object"].iter().any(|part| step.ends_with(part))
    });
    assert!(steps.len() >= 8, "{steps:?}");

    for step in steps {
        send_to_bucket(&rig, &sandbox);
        arm_crash(&rig, std::slice::from_ref(&step));
        sandbox.api.try_send("POST", &sandbox.path("/wake"), &json!({}));
        rig.revive();
        assert!(sandbox.holds_its_memory(), "after {step}");
        await_arrival(&rig, &bucket);
        rig.assert_clean();
    }
    sandbox.destroy();
    assert_holds_only(&rig, &[]);
}
