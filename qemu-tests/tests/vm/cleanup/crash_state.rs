//! The supervisor dies at every step of saving, waking, tiering and collecting. No answered snapshot is ever lost.

use mayfly_qemu_tests::{Reply, Rig, Sandbox, until};
use serde_json::{Value, json};

use crate::support::faults::{arm_crash, assert_holds_only, steps_of};
use crate::support::hosts::{rig_with_bucket, tier_now};
use crate::support::json::column;

/// Crashes the supervisor at each step of a request in turn.
///
/// `prepare` gives the request for a round. `check` is called after each crash, and once after no crash.
pub fn crash_at_every_step(
    rig: &mut Rig,
    among: &[&str],
    mut prepare: impl FnMut(&Rig) -> (&'static str, String, Value),
    mut check: impl FnMut(&Rig, Value),
) {
    let send = |rig: &Rig, (method, path, body): &(&str, String, Value), round: usize| {
        let request = rig.api().request(method, path).header("Idempotency-Key", format!("{path} {round}"));
        request.json(&body.as_object().cloned().unwrap_or_default()).send().and_then(Reply::read).ok()
    };
    let finish = |rig: &Rig, request, round, step: &str| {
        let reply = send(rig, &request, round).unwrap();
        assert!(reply.status < 300 || request.0 == "DELETE" && reply.status == 404, "after {step}: {reply:?}");
        serde_json::from_str(&reply.text).unwrap_or_default()
    };
    let request = prepare(rig);
    let mut answer = Value::Null;
    let steps = steps_of(rig, || answer = finish(rig, request, 0, "nothing"));
    assert!(among.iter().all(|step| steps.contains(&step.to_string())), "{steps:?}");
    check(rig, answer);

    for (round, step) in (1..).zip(&steps) {
        let request = prepare(rig);
        arm_crash(rig, &steps[..round]);
        assert!(send(rig, &request, round).is_none(), "{step} was never reached");
        rig.revive();
        eprintln!("after a crash at {step}");
        check(rig, finish(rig, request, round, step));
    }
}

/// Gives a sandbox that counts, and a check of its next count. It counts on a volume, which a second machine from the
/// same memory would damage.
fn counting(rig: &Rig) -> (Sandbox, impl FnMut() + use<>) {
    rig.api().create_volume("data", 32);
    let sandbox = rig.api().with_volume("data", false);
    sandbox.start_counter("/mnt/data/log");
    let counter = sandbox.clone();
    let mut expected = 1..;
    (sandbox, move || assert_eq!(Some(counter.count()), expected.next()))
}

fn assert_all_goes(rig: &Rig, sandbox: &Sandbox, first_size: &std::collections::BTreeSet<(String, u64)>) {
    assert_eq!(rig.api().post("/v1/store/verify", Value::Null).expect(200)["damaged"], json!([]));
    // On a busy disk, so many snapshots may take longer to go than one request waits.
    until("it is gone with its snapshots", || sandbox.delete("?snapshots=delete").status == 200);
    rig.api().delete("/v1/volumes/data").expect(204);
    assert_eq!(rig.stored_files(), *first_size);
    rig.assert_no_machines();
}

#[test]
#[ignore = "it saves a guest for each step: run `./dev crash-tests`"]
fn a_crash_at_any_step_of_a_snapshot_or_its_collection_loses_nothing_answered() {
    let mut rig = Rig::start(&[]);
    let first_size = rig.stored_files();
    let (sandbox, mut count) = counting(&rig);
    let mut answered = Vec::new();
    let take = |_: &Rig| ("POST", sandbox.path("/snapshots"), Value::Null);
    crash_at_every_step(&mut rig, &["flushed", "captured", "committed.snapshot"], take, |rig, snapshot| {
        answered.insert(0, snapshot["id"].as_str().unwrap().to_owned());
        assert_eq!(column(&rig.api().get("/v1/snapshots").expect(200), "id"), answered);
        count();
        assert_holds_only(rig, &[&sandbox]);
    });

    let delete = |_: &Rig| ("DELETE", format!("/v1/snapshots/{}", sandbox.snapshot()), Value::Null);
    crash_at_every_step(&mut rig, &["committed.deleting", "sweep", "swept"], delete, |rig, _| {
        assert_eq!(column(&rig.api().get("/v1/snapshots").expect(200), "id"), answered);
        rig.assert_clean();
    });
    for (counted, snapshot) in (1..).zip(answered.iter().rev()) {
        let clone = rig.api().restore(snapshot);
        assert_eq!(clone.count(), counted);
        clone.destroy();
    }
    assert_all_goes(&rig, &sandbox, &first_size);
}

fn crash_at_every_step_of(action: &str, among: &[&str]) {
    let mut rig = Rig::start(&[]);
    let first_size = rig.stored_files();
    let (sandbox, mut count) = counting(&rig);
    // The first machine has fewer resources than those after it.
    sandbox.hibernate();
    count();
    let prepare = |_: &Rig| {
        if action == "/wake" {
            sandbox.hibernate();
        }
        ("POST", sandbox.path(action), Value::Null)
    };
    crash_at_every_step(&mut rig, among, prepare, |rig, _| {
        count();
        assert_holds_only(rig, &[&sandbox]);
    });
    assert_all_goes(&rig, &sandbox, &first_size);
}

#[test]
#[ignore = "it saves a guest for each step: run `./dev crash-tests`"]
fn a_crash_at_any_step_of_hibernation_leaves_it_running_or_asleep() {
    crash_at_every_step_of("/hibernate", &["captured", "committed.hibernated", "release.vmm", "swept"]);
}

#[test]
#[ignore = "it saves a guest for each step: run `./dev crash-tests`"]
fn a_crash_at_any_step_of_a_wake_leaves_it_asleep_or_running() {
    crash_at_every_step_of("/wake", &["make.vmm", "resume", "committed.awake", "release.saved_state"]);
}

#[test]
#[ignore = "it moves a snapshot for each step: run `./dev crash-tests`"]
fn a_crash_at_any_step_of_tiering_or_of_coming_back_leaves_one_whole_copy() {
    let Some((mut rig, bucket)) = rig_with_bucket(&[]) else { return };
    let first_size = rig.stored_files();
    let (sandbox, mut count) = counting(&rig);
    sandbox.sh("head -c 5M /dev/urandom >/file");
    let assert_one_copy = |rig: &Rig, packs: usize| {
        until("nothing else is in the bucket", || {
            let pack = |object: &String| object.rsplit_once('/').unwrap().0.to_owned();
            bucket.objects().iter().map(pack).collect::<std::collections::BTreeSet<_>>().len() == packs
        });
        rig.assert_clean();
    };

    let tier = |_: &Rig| {
        sandbox.hibernate();
        ("POST", "/v1/store/tier".into(), json!({"unused_seconds": 0}))
    };
    crash_at_every_step(&mut rig, &["committed.pack_plan", "upload", "committed.tiered", "swept"], tier, |rig, _| {
        assert_one_copy(rig, 1);
        count();
    });
    let wake = |rig: &Rig| {
        sandbox.hibernate();
        tier_now(rig);
        ("POST", sandbox.path("/wake"), Value::Null)
    };
    crash_at_every_step(&mut rig, &["download", "committed.recalled", "release.remote_object"], wake, |rig, _| {
        count();
        assert_one_copy(rig, 0);
    });
    assert_all_goes(&rig, &sandbox, &first_size);
}

#[test]
#[ignore = "it forks for each step: run `./dev crash-tests`"]
fn a_crash_at_any_step_of_a_fork_or_a_volumes_clone_leaves_one_of_it() {
    let mut rig = Rig::start(&[]);
    let first_size = rig.stored_files();
    let (sandbox, mut count) = counting(&rig);
    let fork = |_: &Rig| ("POST", sandbox.path("/fork-tree"), json!({"count": 1}));
    crash_at_every_step(&mut rig, &["captured", "committed.running", "committed.tree_answered"], fork, |rig, tree| {
        let fork = rig.api().sandbox(tree["children"][0].clone());
        assert_holds_only(rig, &[&sandbox, &fork]);
        fork.count();
        fork.destroy();
        count();
    });
    let clone = |_: &Rig| ("POST", "/v1/volumes".into(), json!({"name": "clone", "from_volume": "data"}));
    crash_at_every_step(&mut rig, &["committed.volume_plan", "flushed", "committed.volume_ready"], clone, |rig, _| {
        count();
        rig.api().delete("/v1/volumes/clone").expect(204);
        rig.assert_clean();
    });
    assert_all_goes(&rig, &sandbox, &first_size);
}
