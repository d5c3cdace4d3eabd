//! Owners, expiries, bills and quotas of what is kept, and the store that holds it.

use std::collections::BTreeSet;
use std::time::Duration;

use mayfly_qemu_tests::{Rig, assert_contains, in_parallel, until};
use serde_json::{Value, json};

use crate::support::cli::mayfly;
use crate::support::json::column;

#[test]
fn all_that_is_kept_expires_after_a_warning_and_never_while_in_use() {
    let rig = Rig::start(&["--reconcile-seconds", "1"]);
    let api = rig.api();
    let first_size = rig.stored_files();
    api.create_volume("older", 16);
    mayfly(&rig, &["org", "retention", "default", "--snapshots", "1s", "--volumes", "1h", "--hibernated", "1s"]);
    api.create_volume("data", 16);
    let source = api.with_volume("data", false);
    mayfly(&rig, &["volume", "set", "data", "--expires", "2s"]);
    let used = source.snapshot();
    let unused = source.snapshot();
    let lasting = mayfly(&rig, &["snapshot", "create", &source.id, "--expires", "never", "--owner", "release team"]);
    let clone = api.restore(&used);
    let exists = |path: &str| api.get(path).status == 200;
    assert!(exists("/v1/volumes/data"));
    assert!(exists(&format!("/v1/snapshots/{unused}")));

    source.hibernate();
    let receipt = source.await_receipt();
    assert_eq!(receipt["reason"], "expired");
    assert_eq!(column(&receipt["kept"], "name").len(), 4);
    until("the unused ones have expired", || {
        !exists("/v1/volumes/data") && !exists(&format!("/v1/snapshots/{unused}"))
    });
    assert!(exists(&format!("/v1/snapshots/{used}")));
    clone.destroy();
    until("the used one has too", || column(&api.get("/v1/kept").expect(200), "name") == ["older", &*lasting]);
    for (subject, warning, end) in [
        (&*unused, "snapshot.expiring", "snapshot.deleted"),
        ("data", "volume.expiring", "volume.deleted"),
        (&source.id, "sandbox.expiring", "sandbox.ended"),
    ] {
        let actions = column(&api.get(&format!("/v1/events?subject={subject}")).expect(200), "action");
        let place = |wanted| actions.iter().position(|action| action == wanted).expect(wanted);
        assert!(place(warning) < place(end), "{actions:?}");
    }

    let change = |change| api.send("PATCH", &format!("/v1/snapshots/{lasting}"), change);
    change(json!({"expires_at": "2001-01-01T00:00:00Z"})).refused(400, "invalid_request", "has passed");
    assert_eq!(change(json!({"expires_at": "2099-01-01T00:00:00Z"})).expect(200)["owner"], "release team");
    mayfly(&rig, &["snapshot", "set", &lasting, "--expires", "2s"]);
    api.delete("/v1/volumes/older").expect(204);
    until("the store is as it was", || rig.stored_files() == first_size);
}

#[test]
#[ignore = "it is left out to keep `./dev test` quick: run `./dev slow-tests`"]
fn what_expired_while_the_host_was_down_gets_its_whole_notice() {
    let mut rig = Rig::start(&["--expiry-warning-seconds", "600"]);
    let api = rig.api();
    let expires_at = jiff::Timestamp::now() + Duration::from_secs(3);
    api.post("/v1/volumes", json!({"name": "data", "size_mb": 16, "expires_at": expires_at})).expect(201);
    rig.kill();
    until("its time has passed", || jiff::Timestamp::now() > expires_at);

    rig.flags.extend(["--reconcile-seconds".into(), "1".into()]);
    let steps_before = rig.steps().len();
    rig.serve();
    let looks = || rig.steps()[steps_before..].iter().filter(|step| *step == "committed.watch.expiry").count();
    until("three rounds are over", || looks() > 4);
    let shown = api.get("/v1/volumes/data").expect(200)["expires_at"].clone();
    let warning = api.list("/v1/events?subject=data").pop().unwrap();
    assert_eq!(warning["action"], "volume.expiring");
    assert_eq!(warning["detail"]["expires_at"], shown);
    let [warned_at, shown] =
        [&warning["at"], &shown].map(|time| time.as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
    assert_eq!(shown.duration_since(warned_at).as_secs(), 600);

    // Its owner can still choose an earlier time.
    mayfly(&rig, &["volume", "set", "data", "--expires", "1s"]);
    until("it has expired", || api.get("/v1/volumes/data").status == 404);
}

#[test]
fn what_is_kept_is_listed_billed_and_bounded_by_the_quota() {
    let rig = Rig::start(&["--reconcile-seconds", "1", "--price-storage-gib-month", "1073741824"]);
    let api = rig.api();
    api.create_volume("data", 1000);
    let hibernated = api.create(json!({"owner": "ci", "volumes": [{"name": "data"}]}));
    hibernated.sh("head -c 8M /dev/urandom >/dev/shm/file");
    let older = hibernated.snapshot();
    let newer = hibernated.snapshot();
    hibernated.hibernate();

    let audit = api.get("/v1/audit").expect(200);
    let kept = &audit["durable"].as_array().unwrap()[2..];
    assert_eq!(column(&json!(kept), "kind"), ["volume", "snapshot", "snapshot", "hibernated"]);
    assert_eq!(column(&json!(kept), "owner"), ["admin", "admin", "admin", "ci"]);
    assert_eq!(audit["clean"], true, "{audit:#}");
    assert!(kept.iter().all(|one| one["monthly_cost_micros"] == one["size_bytes"] && one["last_used_at"].is_string()));
    assert!(
        ["MONTHLY COST", "UNUSED", &newer, &hibernated.id].iter().all(|part| mayfly(&rig, &["audit"]).contains(part))
    );
    let stored = || hibernated.get("/metrics").expect(200)["storage_mib_seconds"].as_u64().unwrap();
    let before = stored();
    until("each has been billed", || {
        let groups = column(&api.get("/v1/usage").expect(200), "group");
        stored() > before && groups.contains(&newer) && groups.iter().any(|group| group.ends_with(" data"))
    });

    // What two snapshots shared is billed to the one that is left.
    let figure = |name| api.get(&format!("/v1/snapshots/{newer}")).expect(200)[name].as_u64().unwrap();
    let added = figure("size_bytes");
    mayfly(&rig, &["snapshot", "rm", &older]);
    assert_eq!(figure("size_bytes"), added);
    assert!(figure("held_bytes") > added + (7 << 20));

    mayfly(&rig, &["org", "quota", "default", "--storage-mb", "5000"]);
    api.post("/v1/sandboxes", json!({})).refused(429, "quota_exceeded", "`storage_mb`");
    api.post("/v1/volumes", json!({"name": "more", "size_mb": 4000})).refused(429, "quota_exceeded", "`storage_mb`");
    api.send("PATCH", "/v1/volumes/data", json!({"size_mb": 5000})).refused(429, "quota_exceeded", "`storage_mb`");
    hibernated.sh("true");
    hibernated.post("/snapshots", Value::Null).refused(429, "quota_exceeded", "`storage_mb`");
    assert_eq!(api.list("/v1/volumes").len(), 1);

    // There is room for a snapshot, though not for this one, however often it is tried.
    hibernated.sh("head -c 40M /dev/urandom >/dev/shm/file");
    mayfly(&rig, &["snapshot", "rm", &newer]);
    mayfly(&rig, &["org", "quota", "default", "--storage-mb", "5136"]);
    for _ in 0..2 {
        hibernated.post("/snapshots", Value::Null).refused(429, "quota_exceeded", "`storage_mb`");
    }
}

#[test]
fn a_corrupt_chunk_is_named_and_never_run() {
    let rig = Rig::start(&["--image-cache-mb", "0"]);
    let source = rig.create();
    let api = rig.api();
    let first_size = rig.stored_files();
    let snapshot = source.snapshot();
    source.destroy();
    api.restore(&snapshot).destroy();
    mayfly(&rig, &["store", "collect"]);
    let own = &rig.stored_files() - &first_size;
    assert!(own.iter().all(|(path, _)| !path.contains("images")), "the cache is bounded: {own:?}");
    assert_contains(&mayfly(&rig, &["store", "verify"]), "damaged: 0");

    let chunks: Vec<_> = own
        .iter()
        .map(|(path, _)| rig.data.join(path))
        .filter(|path| path.parent().unwrap().ends_with("chunks"))
        .collect();
    std::fs::copy(&chunks[1], &chunks[0]).unwrap();
    let name = chunks[0].file_name().unwrap().to_str().unwrap();
    api.post("/v1/sandboxes", json!({"from_snapshot": snapshot})).refused(
        500,
        "create_failed",
        &format!("{name} is corrupt"),
    );
    let verified = rig.cli(&["store", "verify"]).output().unwrap();
    let report = String::from_utf8(verified.stdout).unwrap();
    assert_eq!(verified.status.code(), Some(1), "{report}");
    assert!(report.contains(name), "{report}");
    assert!(report.contains(&snapshot), "{report}");
    assert!(!rig.cli(&["snapshot", "export", &snapshot, "out"]).status().unwrap().success());
    assert!(!rig.scratch.join("out").exists());
    rig.assert_no_machines();

    mayfly(&rig, &["snapshot", "rm", &snapshot]);
    assert_eq!(rig.stored_files(), first_size);
}

#[test]
fn collections_beside_snapshots_and_deletions_lose_nothing() {
    let rig = Rig::start(&[]);
    let api = rig.api();
    let first_size = rig.stored_files();
    let kept = std::thread::scope(|scope| {
        let writers = scope.spawn(|| {
            in_parallel(2, 2, |_| {
                let source = api.create(json!({}));
                source.start_counter("/log");
                let mut last = source.snapshot();
                for _ in 0..3 {
                    source.count();
                    // The new one shares most of its chunks with the one that goes meanwhile.
                    let path = format!("/v1/snapshots/{last}");
                    last = in_parallel(2, 2, |turn| if turn == 0 { source.snapshot() } else { api.delete(&path).text })
                        .concat();
                }
                source.destroy();
                last
            })
        });
        while !writers.is_finished() {
            api.post("/v1/store/collect", Value::Null).expect(200);
        }
        writers.join().unwrap()
    });
    assert_eq!(api.post("/v1/store/verify", Value::Null).expect(200)["damaged"], json!([]));
    assert_eq!(
        BTreeSet::from_iter(column(&api.get("/v1/snapshots").expect(200), "id")),
        kept.iter().cloned().collect()
    );
    for snapshot in kept {
        let clone = api.restore(&snapshot);
        assert_eq!(clone.count(), 4);
        clone.destroy();
        mayfly(&rig, &["snapshot", "rm", &snapshot]);
    }
    assert_eq!(rig.stored_files(), first_size);
}
