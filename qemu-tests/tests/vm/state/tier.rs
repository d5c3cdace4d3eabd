//! The S3 tier.

use mayfly_qemu_tests::{Bucket, assert_contains, until};
use serde_json::{Value, json};

use crate::support::cli::mayfly;
use crate::support::hosts::{rig_with_bucket, tier_now};
use crate::support::json::column;

#[test]
fn cold_state_goes_to_the_bucket_encrypted_comes_back_and_leaves_nothing() {
    let Some((mut rig, bucket)) = rig_with_bucket(&["--tier-after-seconds", "2", "--reconcile-seconds", "1"]) else {
        return;
    };
    let api = rig.api();
    let first_size = rig.stored_files();
    let sleeper = rig.create();
    sleeper.start_counter("/log");
    sleeper.sh("head -c 6M /dev/urandom >/file");
    // Random bytes would show through compression.
    let marker =
        sleeper.api.request("GET", &sleeper.path("/fs?path=/file")).send().unwrap().bytes().unwrap().slice(9000..9032);
    let snapshot = sleeper.snapshot();
    sleeper.count();
    sleeper.hibernate();

    let remote = || column(&api.get("/v1/kept").expect(200), "remote");
    until("both have moved", || remote().iter().all(|url| url.starts_with("s3://cold/tier/")));
    until("their chunks have left", || {
        (&rig.stored_files() - &first_size).iter().all(|(path, _)| path.contains("manifests"))
    });
    let objects = bucket.objects();
    assert!(objects.len() >= 4, "{objects:?}");
    assert!(objects.iter().all(|object| !bucket.read(object).windows(32).any(|bytes| bytes == marker)));
    rig.assert_clean();

    rig.reboot();
    rig.flags.splice(..2, []);
    rig.serve();
    let clone = api.restore(&snapshot);
    assert_eq!((sleeper.count(), clone.count()), (2, 1));
    assert_eq!((bucket.objects(), remote()), (vec![], vec![String::new()]));
    clone.destroy();

    sleeper.hibernate();
    tier_now(&rig);
    let urls = remote();
    let receipt = sleeper.delete("?snapshots=delete").expect(200);
    assert!(urls.len() == 2 && urls.iter().all(|url| column(&receipt["resources"], "name").contains(url)), "{receipt}");
    assert_eq!((bucket.objects(), rig.stored_files()), (vec![], first_size));
    assert!(!rig.log().contains(Bucket::SECRET));
    rig.assert_clean();
}

#[test]
fn with_the_bucket_down_a_tiered_sleepers_destroy_drains_until_it_is_back() {
    let Some((mut rig, bucket)) = rig_with_bucket(&["--reconcile-seconds", "1"]) else { return };
    let api = rig.api();
    let sleeper = rig.create();
    let snapshot = format!("/v1/snapshots/{}", sleeper.snapshot());
    sleeper.hibernate();
    tier_now(&rig);
    let local = rig.create();
    local.hibernate();

    bucket.set_reachable(&rig, false);
    sleeper.post("/wake", Value::Null).refused(502, "bucket_failed", "cannot fetch");
    api.post("/v1/store/tier", json!({"unused_seconds": 0})).refused(502, "bucket_failed", "bucket");
    local.destroy();
    sleeper.delete("").refused(502, "draining", "remote_object s3://cold/tier/");
    api.delete(&snapshot).refused(502, "draining", "tried again");
    rig.kill();
    rig.serve();
    let audit = api.get("/v1/audit").expect(200);
    assert_eq!((sleeper.status(), column(&audit["draining"], "kind").len()), ("draining".into(), 2), "{audit}");
    assert_eq!(column(&audit["unobserved"], "kind"), ["remote_object"]);

    bucket.set_reachable(&rig, true);
    sleeper.await_receipt();
    until("the host is clean", || api.get("/v1/audit").expect(200)["clean"] == true);
    assert_eq!(bucket.objects(), [] as [String; 0]);
}

#[test]
fn the_audit_lists_the_bucket_itself_and_a_changed_object_is_never_run() {
    let Some((rig, bucket)) = rig_with_bucket(&[]) else { return };
    let api = rig.api();
    let sleeper = rig.create();
    sleeper.start_counter("/log");
    sleeper.hibernate();
    tier_now(&rig);

    let object = bucket.objects().remove(0);
    let own = format!("/buckets/cold/tier/{}", rig.instance());
    let neighbour = "/buckets/cold/tier/0therone/pack/1";
    [&format!("{own}/forgotten/1"), &format!("{own}/loose"), neighbour]
        .iter()
        .for_each(|path| bucket.write(path, vec![1]));
    assert_eq!(column(&api.get("/v1/audit").expect(200)["orphans"], "kind"), ["remote_object"; 2]);
    assert_eq!(api.post("/v1/audit/repair", Value::Null).expect(200)["clean"], true);
    assert_eq!(bucket.objects().iter().filter(|path| !path.contains("/pack") || *path == neighbour).count(), 1);

    let sound = bucket.read(&object);
    bucket.write(&object, [&[!sound[0]], &sound[1..]].concat());
    sleeper.post("/wake", Value::Null).refused(502, "bucket_failed", "is corrupt");
    bucket.write(&object, sound);
    assert_eq!(sleeper.count(), 1);

    // An admin can give up on a bucket that has gone for good.
    let snapshot = sleeper.snapshot();
    sleeper.hibernate();
    tier_now(&rig);
    bucket.set_reachable(&rig, false);
    mayfly(&rig, &["snapshot", "rm", "--abandon", &snapshot]);
    let receipt = sleeper.delete("").expect(502);
    let stuck =
        receipt["resources"].as_array().unwrap().iter().find(|resource| resource["outcome"] == "failed").unwrap();
    mayfly(&rig, &["resource", "abandon", &sleeper.id, stuck["name"].as_str().unwrap()]);
    assert_contains(&sleeper.await_receipt().to_string(), "may still exist");
}
