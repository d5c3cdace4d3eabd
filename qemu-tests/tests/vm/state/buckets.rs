//! The S3 tier against servers that are not like SeaweedFS, and across a bad network.

use std::time::Duration;

use mayfly_qemu_tests::{Bucket, BucketProxy, Call, Dialect, Mishap, Rig, assert_contains, until};
use serde_json::Value;

use crate::support::hosts::tier_now;

const DENIED: Mishap = Mishap::Refused { status: 403, code: "AccessDenied" };
const SLOW_DOWN: Mishap = Mishap::Refused { status: 503, code: "SlowDown" };

struct Proxied {
    bucket: Bucket,
    proxy: BucketProxy,
    rig: Rig,
}

fn start(dialect: Dialect, flags: &[&str]) -> Option<Proxied> {
    let mut rig = Rig::seeded(flags);
    let bucket = Bucket::attach(&mut rig)?;
    let proxy = BucketProxy::attach(&mut rig, dialect);
    rig.serve();
    Some(Proxied { bucket, proxy, rig })
}

#[test]
#[ignore = "it moves a sandbox to the bucket twice: run `./dev slow-tests`"]
fn packs_come_and_go_on_gcs_and_ceph_even_if_a_deletion_is_sent_twice() {
    let Some(Proxied { bucket, proxy, rig }) = &start(Dialect::Gcs, &[]) else { return };
    let sandbox = rig.create();
    sandbox.start_counter("/log");

    for (round, dialect) in (1..).zip([Dialect::Gcs, Dialect::Ceph]) {
        proxy.set_dialect(dialect);
        sandbox.hibernate();
        tier_now(rig);
        assert!(!bucket.objects().is_empty());

        proxy.plan(Call::Delete, &[Mishap::LostAnswer]);
        assert_eq!(sandbox.count(), round);
        assert_eq!(proxy.clear(), 0);
        assert_eq!(bucket.objects(), [""; 0]);
        rig.assert_clean();
    }
}

#[test]
#[ignore = "it waits for the reconciler: run `./dev slow-tests`"]
fn only_a_listing_shows_that_an_object_is_absent() {
    let Some(Proxied { bucket, proxy, rig }) = &start(Dialect::Ceph, &["--reconcile-seconds", "1"]) else { return };
    let sandbox = rig.create();
    sandbox.hibernate();
    tier_now(rig);

    proxy.plan(Call::Get, &[DENIED]);
    sandbox.post("/wake", Value::Null).refused(502, "bucket_failed", "AccessDenied");
    let object = bucket.objects().remove(0);
    let bytes = bucket.read(&object);
    bucket.remove(&object);
    sandbox.post("/wake", Value::Null).refused(502, "bucket_failed", "00000001 is missing");
    bucket.write(&object, bytes);

    let assert_drains_for = |request: &str| {
        let reply = sandbox.delete("");
        reply.refused(502, "draining", "remote_object");
        let resources = reply.expect(502)["resources"].to_string();
        assert_contains(&resources, request);
        assert_contains(&resources, "AccessDenied");
    };
    proxy.plan(Call::Delete, &[DENIED; 1000]);
    assert_drains_for("DELETE");
    proxy.plan(Call::List, &[DENIED; 1000]);
    for object in bucket.objects() {
        bucket.remove(&object);
    }
    assert_drains_for("list request");

    proxy.clear();
    sandbox.await_receipt();
    until("the host is clean", || rig.api().get("/v1/audit").expect(200)["clean"] == true);
}

#[test]
#[ignore = "it waits out stalls: run `./dev slow-tests`"]
fn transfers_outlast_stalls_throttling_slow_bodies_and_cut_connections() {
    let Some(Proxied { bucket, proxy, rig }) = &start(Dialect::Gcs, &[]) else { return };
    let stall = Mishap::Stall(Duration::from_secs(6));
    let too_many = Mishap::Refused { status: 429, code: "TooManyRequests" };
    let timed_out = Mishap::Refused { status: 400, code: "RequestTimeout" };
    let sandbox = rig.create();
    let digest = sandbox.sh("head -c 6M /dev/urandom >/file; sha256sum /file");
    sandbox.hibernate();

    proxy.plan(Call::List, &[SLOW_DOWN, Mishap::CutBody]);
    proxy.plan(Call::Put, &[stall, SLOW_DOWN, too_many, timed_out, Mishap::LostAnswer]);
    tier_now(rig);
    assert_eq!(proxy.clear(), 0);

    proxy.plan(Call::Get, &[Mishap::HungBody, SLOW_DOWN, Mishap::CutBody, Mishap::SlowBody(Duration::from_secs(25))]);
    proxy.plan(Call::Delete, &[stall, SLOW_DOWN, too_many]);
    sandbox.post("/wake", Value::Null).expect(200);
    assert_eq!(sandbox.sh("sha256sum /file"), digest);
    assert_eq!(proxy.clear(), 0);
    assert_eq!(bucket.objects(), [""; 0]);
    rig.assert_clean();
}
