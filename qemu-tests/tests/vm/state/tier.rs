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
    let hibernated = rig.create();
    hibernated.start_counter("/log");
    hibernated.sh("head -c 6M /dev/urandom >/file");
    // Random bytes would show through compression.
    let marker = hibernated
        .api
        .request("GET", &hibernated.path("/fs?path=/file"))
        .send()
        .unwrap()
        .bytes()
        .unwrap()
        .slice(9000..9032);
    let snapshot = hibernated.snapshot();
    hibernated.count();
    hibernated.hibernate();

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
    assert_eq!(hibernated.count(), 2);
    assert_eq!(clone.count(), 1);
    assert_eq!(bucket.objects(), [""; 0]);
    assert_eq!(remote(), [""]);
    clone.destroy();

    hibernated.hibernate();
    tier_now(&rig);
    let urls = remote();
    let receipt = hibernated.delete("?snapshots=delete").expect(200);
    assert_eq!(urls.len(), 2, "{receipt}");
    assert!(urls.iter().all(|url| column(&receipt["resources"], "name").contains(url)), "{receipt}");
    assert_eq!(bucket.objects(), [""; 0]);
    assert_eq!(rig.stored_files(), first_size);
    assert!(!rig.log().contains(Bucket::SECRET));
    rig.assert_clean();
}

#[test]
fn with_the_bucket_down_the_destroy_of_a_tiered_sandbox_drains_until_it_is_back() {
    let Some((mut rig, bucket)) = rig_with_bucket(&["--reconcile-seconds", "1"]) else { return };
    let api = rig.api();
    let hibernated = rig.create();
    let snapshot = format!("/v1/snapshots/{}", hibernated.snapshot());
    hibernated.hibernate();
    tier_now(&rig);
    let local = rig.create();
    local.hibernate();

    bucket.set_reachable(&rig, false);
    hibernated.post("/wake", Value::Null).refused(502, "bucket_failed", "cannot fetch");
    api.post("/v1/store/tier", json!({"unused_seconds": 0})).refused(502, "bucket_failed", "bucket");
    local.destroy();
    hibernated.delete("").refused(502, "draining", "remote_object s3://cold/tier/");
    api.delete(&snapshot).refused(502, "draining", "tried again");
    rig.kill();
    rig.serve();
    let audit = api.get("/v1/audit").expect(200);
    assert_eq!(hibernated.status(), "draining", "{audit}");
    assert_eq!(column(&audit["draining"], "kind").len(), 2, "{audit}");
    assert_eq!(column(&audit["unobserved"], "kind"), ["remote_object"]);

    bucket.set_reachable(&rig, true);
    hibernated.await_receipt();
    until("the host is clean", || api.get("/v1/audit").expect(200)["clean"] == true);
    assert_eq!(bucket.objects(), [] as [String; 0]);
}

#[test]
fn the_audit_lists_the_bucket_itself_and_a_changed_object_is_never_run() {
    let Some((rig, bucket)) = rig_with_bucket(&[]) else { return };
    let api = rig.api();
    let hibernated = rig.create();
    hibernated.start_counter("/log");
    hibernated.hibernate();
    tier_now(&rig);

    let object = bucket.objects().remove(0);
    let own = format!("/buckets/cold/tier/{}", rig.instance());
    let neighbour = "/buckets/cold/tier/0therone/pack/1";
    for path in [&format!("{own}/forgotten/1"), &format!("{own}/loose"), neighbour] {
        bucket.write(path, vec![1]);
    }
    assert_eq!(column(&api.get("/v1/audit").expect(200)["orphans"], "kind"), ["remote_object"; 2]);
    assert_eq!(api.post("/v1/audit/repair", Value::Null).expect(200)["clean"], true);
    assert_eq!(bucket.objects().iter().filter(|path| !path.contains("/pack") || *path == neighbour).count(), 1);

    let sound = bucket.read(&object);
    bucket.write(&object, [&[!sound[0]], &sound[1..]].concat());
    hibernated.post("/wake", Value::Null).refused(502, "bucket_failed", "is corrupt");
    bucket.write(&object, sound);
    assert_eq!(hibernated.count(), 1);

    // An admin can give up on a bucket that has gone for good.
    let snapshot = hibernated.snapshot();
    hibernated.hibernate();
    tier_now(&rig);
    bucket.set_reachable(&rig, false);
    mayfly(&rig, &["snapshot", "rm", "--abandon", &snapshot]);
    let receipt = hibernated.delete("").expect(502);
    let stuck =
        receipt["resources"].as_array().unwrap().iter().find(|resource| resource["outcome"] == "failed").unwrap();
    mayfly(&rig, &["resource", "abandon", &hibernated.id, stuck["name"].as_str().unwrap()]);
    assert_contains(&hibernated.await_receipt().to_string(), "may still exist");
}
