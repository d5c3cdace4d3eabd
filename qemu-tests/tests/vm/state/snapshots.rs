//! Snapshots and forks.

use std::collections::BTreeSet;

use mayfly_qemu_tests::{Internet, Rig, assert_contains, until};
use serde_json::{Value, json};

use crate::support::json::column;

const MIB: u64 = 1 << 20;

#[test]
fn a_snapshot_carries_on_from_its_instant_and_outlives_its_source_and_its_parent() {
    let mut rig = Rig::start(&[]);
    let api = rig.api();
    let first_size = rig.stored_files();
    let source = api.create(json!({"env": {"A": "kept", "B": "old"}, "network": {"egress": "none"}}));
    source.start_counter("/log");
    assert_eq!([source.count(), source.count()], [1, 2]);
    let sum = source.sh("head -c 10M /dev/urandom | tee /data | cksum");

    let taken = source.post("/snapshots", Value::Null).expect(201);
    let parent = taken["id"].as_str().unwrap();
    let size = taken["size_bytes"].as_u64().unwrap();
    assert!((10 * MIB..30 * MIB).contains(&size), "{taken}");
    assert_eq!(taken["synced"], true);
    assert_eq!(taken["expires_at"], Value::Null);
    assert_eq!(taken["owner"], "admin");
    assert_eq!(source.count(), 3);
    let again = source.post("/snapshots", Value::Null).expect(201);
    assert!(again["size_bytes"].as_u64().unwrap() < size - 10 * MIB, "only what changed is stored: {again}");

    let receipt = source.destroy();
    assert_eq!(column(&receipt["kept"], "name"), [parent, again["id"].as_str().unwrap()]);
    let kept = api.get(&format!("/v1/snapshots/{parent}")).expect(200);
    let time = |value: &Value| value.as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    assert_eq!(time(&kept["expires_at"]).duration_since(time(&receipt["ended_at"])).as_hours(), 7 * 24);
    assert_eq!(kept["expires_at"], receipt["kept"][0]["expires_at"]);
    assert_eq!(kept["sandbox_id"], json!(source.id));

    api.post("/v1/sandboxes", json!({"from_snapshot": parent, "memory_mb": 1024})).refused(
        400,
        "impossible_size",
        "512",
    );
    let clone = api.create(json!({"from_snapshot": parent, "template": "ignored", "env": {"B": "new"}}));
    assert_eq!(clone.count(), 3);
    assert_eq!(clone.created["network"]["egress"], "none");
    assert_eq!(clone.sh("echo $A $B; hostname"), format!("kept new\n{}", clone.id));

    // The clone's memory is still the deleted snapshot's, and its own snapshot is made of that.
    for id in [parent, again["id"].as_str().unwrap()] {
        api.delete(&format!("/v1/snapshots/{id}")).expect(204);
        api.get(&format!("/v1/snapshots/{id}")).refused(404, "not_found", "no snapshot");
    }
    rig.kill();
    rig.serve();
    let child = clone.snapshot();
    clone.destroy();
    rig.reboot();
    rig.serve();
    let grandchild = api.restore(&child);
    assert_eq!(grandchild.count(), 4);
    assert_eq!(grandchild.sh("cksum </data"), sum);
    rig.assert_clean();

    let last = grandchild.snapshot();
    let receipt = grandchild.delete("?snapshots=delete").expect(200);
    assert_eq!(receipt["kept"], json!([]), "{receipt}");
    assert!(column(&receipt["resources"], "name").contains(&last), "{receipt}");
    assert_eq!(clone.delete("?snapshots=delete").expect(200)["kept"], json!([]));
    assert_eq!(api.list("/v1/snapshots"), [] as [Value; 0]);
    assert_eq!(rig.stored_files(), first_size);
    rig.assert_clean();
}

#[test]
fn commands_stream_on_through_a_snapshot_and_work_in_source_and_clone() {
    let rig = Rig::start(&[]);
    let source = rig.create();
    let script = "i=0; until [ -e /stop ]; do i=$((i + 1)); echo $i; echo $i >>/written; done; echo end";
    let mut output = source.stream(json!({"cmd": script}));
    let (begun, _) = output.until_output("\n20\n");
    let reader = std::thread::spawn(move || output.finish());
    let clone = rig.api().restore(&source.snapshot());
    for sandbox in [&source, &clone] {
        sandbox.sh("touch /stop; while pgrep -f 'unti[l] ' >/dev/null; do sleep 0.1; done; seq $(wc -l </written) | cmp - /written");
    }
    let (rest, (last, exit)) = reader.join().unwrap();
    assert_eq!(begun + &rest, source.sh("cat /written") + "\nend\n");
    assert_eq!(last, "exit");
    assert_eq!(exit["exit_code"], 0);
}

#[test]
fn a_destroy_waits_for_a_snapshot_under_way_and_keeps_it() {
    let rig = Rig::start(&[]);
    let source = rig.create();
    source.start_counter("/log");
    rig.arm("store", "stall");
    std::thread::scope(|scope| {
        let snapshot = scope.spawn(|| source.snapshot());
        until("it is being stored", || rig.steps().contains(&"store".into()));
        assert_eq!(source.count(), 1);
        let receipt = scope.spawn(|| source.destroy());
        until("the destroy has arrived", || source.status() == "draining");
        rig.disarm("store");
        let snapshot = snapshot.join().unwrap();
        assert_eq!(column(&receipt.join().unwrap()["kept"], "name"), [&*snapshot]);
        assert_eq!(rig.api().restore(&snapshot).count(), 1);
    });
}

#[test]
fn forks_carry_on_apart_with_nothing_that_was_tied_to_their_source() {
    let rig = Rig::start(&[]);
    let internet = Internet::attach(&rig);
    let first_size = rig.stored_files();
    let source =
        rig.api().create(json!({"metadata": {"a": "1"}, "secret_env": {"TOKEN": "hunter2"}, "persistent": true}));
    source.post("/resources", json!({"name": "db", "destroy": {"url": "http://web.test/db"}})).expect(201);
    let key = rig.api_with(source.post("/keys", json!({})).expect(201)["key"].as_str().unwrap());
    source.start_counter("/log");
    source.count();

    let tree = source.post("/fork-tree", json!({"count": 3, "metadata": {"b": "2"}})).expect(201);
    let forks: Vec<_> =
        tree["children"].as_array().unwrap().iter().map(|child| rig.api().sandbox(child.clone())).collect();
    let mut seen = BTreeSet::new();
    for sandbox in forks.iter().chain([&source]) {
        let identity =
            sandbox.sh("head -c 16 /dev/urandom | od -An -tx1; cat /etc/machine-id /proc/sys/kernel/random/boot_id");
        seen.extend(identity.lines().map(str::to_owned));
        assert_eq!(sandbox.count(), 2);
        assert_eq!(sandbox.sh("echo $TOKEN $(hostname)"), format!("hunter2 {}", sandbox.id));
    }
    assert_eq!(seen.len(), 12);
    let winner = &forks[0];
    assert_eq!(winner.created["metadata"], json!({"a": "1", "b": "2"}));
    assert_eq!(winner.created["persistent"], false);
    assert_eq!(winner.sh("echo $TOKEN >/dev/console; curl -s web.test"), "hello");
    assert_contains(&winner.get("/logs").text, "[secret]");
    key.get(&winner.path("")).expect(404);
    key.post(&source.path("/fork"), Value::Null).expect(403);

    source.post("/promote", Value::Null).refused(409, "conflict", "not a fork");
    let promotion = winner.post("/promote", json!({"cleanup_siblings": true})).expect(200);
    assert_eq!(promotion["deleted"].as_array().unwrap().len(), 2);
    assert_eq!(promotion["tree_id"], tree["tree_id"]);
    assert!(internet.requests().iter().all(|request| request.line != "DELETE /db"));
    source.destroy();
    assert_eq!(winner.fork().destroy()["kept"], json!([]));
    assert_eq!(winner.count(), 3);

    // If one of a tree cannot be made, none is left.
    rig.arm("identify", "pass fail");
    winner.post("/fork-tree", json!({"count": 2})).refused(500, "create_failed", "injected");
    rig.disarm("identify");
    winner.post("/fork-tree", json!({"count": 257})).refused(400, "invalid_request", "`count`");
    assert_eq!(column(&rig.api().get("/v1/sandboxes").expect(200), "id"), [&*winner.id]);
    winner.destroy();
    assert_eq!(rig.stored_files(), first_size);
    rig.assert_no_machines();
}

#[test]
fn what_this_host_cannot_resume_says_why_and_boots_cold_only_on_request() {
    let mut rig = Rig::start(&[]);
    let api = rig.api();
    api.create_volume("data", 64);
    let hibernated = api.create(json!({"env": {"A": "kept"}, "volumes": [{"name": "data"}]}));
    hibernated.start_counter("/log");
    hibernated.count();
    hibernated.sh("echo unsynced >/mnt/data/file");
    let snapshot = hibernated.snapshot();
    hibernated.post("/wake", json!({"cold": true})).refused(409, "conflict", "not hibernated");
    hibernated.hibernate();

    rig.stop();
    let release = rig.scratch.join("osrelease");
    rig.sh(&format!("echo 99.1.0 >{release:?}; mount --bind {release:?} /proc/sys/kernel/osrelease"));
    rig.serve();
    assert_contains(
        api.get(&format!("/v1/snapshots/{snapshot}")).expect(200)["cannot_resume"].as_str().unwrap(),
        "not 99.1",
    );
    api.post("/v1/sandboxes", json!({"from_snapshot": snapshot})).refused(409, "cannot_resume", "host kernel");
    hibernated.post("/exec", json!({"cmd": "true"})).refused(409, "cannot_resume", "`cold`");
    assert_eq!(hibernated.status(), "hibernated");

    let booted = api.create(json!({"from_snapshot": snapshot, "cold": true, "memory_mb": 256}));
    hibernated.post("/wake", json!({"cold": true})).expect(200);
    for sandbox in [&booted, &hibernated] {
        assert_eq!(sandbox.get("").expect(200)["boot_mode"], "cold");
        assert_eq!(sandbox.sh("test ! -e /run/ask && cat /log /mnt/data/file && echo $A"), "1\nunsynced\nkept");
    }
    hibernated.hibernate();
    api.send("PATCH", "/v1/volumes/data", json!({"size_mb": 300})).expect(200);
    hibernated.sh("fallocate -l 200M /mnt/data/large");
    booted.start_counter("/second");
    assert_eq!(booted.count(), 1);
    assert_eq!(booted.fork().count(), 2);
    rig.assert_clean();
}

#[test]
fn a_guest_that_does_not_answer_can_still_be_saved() {
    let rig = Rig::start(&[]);
    let source = rig.create();
    source.sh("echo evidence >/file; sync; mkdir /sys/fs/cgroup/init; echo 1 >/sys/fs/cgroup/init/cgroup.procs");
    source.spawn(json!({"cmd": "until [ -e /go ]; do sleep 0.1; done; echo 1 >/sys/fs/cgroup/init/cgroup.freeze"}));
    source.put_file("path=/go", "").expect(200);
    until("guest-init is frozen", || {
        source.get("/metrics").expect(200)["guest"]["read_at"] == source.get("/metrics").expect(200)["guest"]["read_at"]
    });
    let snapshot = source.post("/snapshots", Value::Null).expect(201);
    assert_eq!(snapshot["synced"], false);
    source.destroy();
    assert_eq!(rig.api().create(json!({"from_snapshot": snapshot["id"], "cold": true})).sh("cat /file"), "evidence");
}
