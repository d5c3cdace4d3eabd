//! Volumes: attaching, growing and cloning them, and their part in snapshots.

use std::os::unix::fs::FileExt;

use std::io::Write;
use std::os::unix::net::UnixStream;

use mayfly_qemu_tests::{Api, Rig, assert_contains, in_parallel, until};
use serde_json::{Value, json};

use crate::support::cli::mayfly;
use crate::support::json::column;

fn held_mib(api: &Api, name: &str) -> u64 {
    api.get(&format!("/v1/volumes/{name}")).expect(200)["held_bytes"].as_u64().unwrap() >> 20
}

#[test]
fn a_volume_has_one_writer_or_many_readers_and_is_flushed_before_its_release() {
    let rig = Rig::start(&[]);
    let api = rig.api();
    let made = api.create_volume("data", 20_000);
    assert_eq!(made["attached_to"], json!([]));
    assert_eq!(made["last_attached_at"], Value::Null);
    assert_eq!(made["expires_at"], Value::Null);
    assert!(held_mib(&api, "data") < 8);
    api.post("/v1/volumes", json!({"name": "data", "size_mb": 16})).refused(409, "conflict", "already");
    api.post("/v1/sandboxes", json!({"volumes": [{"name": "absent"}]})).refused(404, "not_found", "absent");

    let attach = |read_only| api.post("/v1/sandboxes", json!({"volumes": [{"name": "data", "read_only": read_only}]}));
    let mut racers = in_parallel(3, 3, |_| attach(false));
    racers.sort_by_key(|reply| reply.status);
    for reply in &racers[1..] {
        reply.refused(409, "conflict", "one writer");
    }
    let writer = api.sandbox(racers[0].expect(201));
    assert_eq!(writer.created["boot_mode"], "snapshot");
    attach(true).refused(409, "conflict", &writer.id);
    api.delete("/v1/volumes/data").refused(409, "conflict", &writer.id);
    let sum = writer.sh("head -c 12M /dev/urandom | tee /mnt/data/file | cksum");
    let receipt = writer.destroy();
    assert_eq!(receipt["kept"], json!([{"kind": "volume", "name": "data", "expires_at": null}]));
    assert_eq!(receipt["notes"], json!([]));
    assert!((12..24).contains(&held_mib(&api, "data")));

    let readers = [(); 2].map(|()| api.with_volume("data", true));
    attach(false).refused(409, "conflict", "one writer");
    assert_eq!(api.get("/v1/volumes/data").expect(200)["attached_to"], json!([readers[0].id, readers[1].id]));
    // The host refuses the write, whatever the guest thinks of its drive.
    assert!(!readers[0].succeeds("dd if=/dev/zero of=/dev/vdc bs=4k count=9 oflag=direct"));
    for reader in readers {
        assert_eq!(reader.sh("! touch /mnt/data/new && cksum </mnt/data/file"), sum);
        reader.destroy();
    }

    let writer = api.create(json!({"volumes": [{"name": "data", "path": "/var/lib/my data"}]}));
    writer.sh("rm '/var/lib/my data/file'; sync");
    until("the host has the room back", || held_mib(&api, "data") < 12);
    writer.destroy();
    api.delete("/v1/volumes/data").expect(204);
    assert_eq!(std::fs::read_dir(rig.data.join("volumes")).unwrap().count(), 0);
    rig.assert_clean();
}

#[test]
fn a_volume_grows_and_is_cloned_even_under_a_writer() {
    let rig = Rig::start(&[]);
    let api = rig.api();
    mayfly(&rig, &["volume", "create", "small", "--size", "16"]);
    let writer = api.with_volume("small", false);
    writer.start_counter("/mnt/small/log");
    assert_eq!(writer.count(), 1);
    assert!(!writer.succeeds("fallocate -l 100M /mnt/small/large"));
    writer.sh("rm /mnt/small/large");
    let resize = |size| api.send("PATCH", "/v1/volumes/small", json!({"size_mb": size}));
    resize(300).refused(409, "conflict", "hibernate or destroy");

    mayfly(&rig, &["volume", "create", "clone", "--from", "small", "--size", "5000"]);
    assert_eq!(writer.count(), 2);
    writer.hibernate();
    api.delete("/v1/volumes/small").refused(409, "conflict", &writer.id);
    resize(8).refused(400, "invalid_request", "from 16");
    assert_eq!(resize(300).expect(200)["size_mb"], 300);
    assert_eq!(writer.count(), 3);
    assert!(writer.succeeds("fallocate -l 100M /mnt/small/large"));

    let names: Vec<_> =
        (1..8).map(|number| json!({"name": api.create_volume(&format!("v{number}"), number)["name"]})).collect();
    let request = |last: &[&str]| json!({"volumes": names.iter().cloned().chain(last.iter().map(|name| json!({"name": name}))).collect::<Value>()});
    api.post("/v1/sandboxes", request(&["clone", "ninth"])).refused(400, "invalid_request", "limit is 8");
    let other = api.create(request(&["clone"]));
    assert_eq!(
        other.sh("fallocate -l 4000M /mnt/clone/large; cat /mnt/clone/log; grep -c ' /mnt/' /proc/mounts"),
        "1\n8"
    );
}

#[test]
fn a_snapshot_or_fork_has_its_own_copy_of_each_volume() {
    let rig = Rig::start(&[]);
    let api = rig.api();
    let first_size = rig.stored_files();
    for name in ["db", "reference"] {
        api.create_volume(name, 64);
    }
    let seeder = api.with_volume("reference", false);
    seeder.sh("echo first >/mnt/reference/file");
    seeder.destroy();
    let source = api.create(json!({"volumes": [{"name": "db"}, {"name": "reference", "read_only": true}]}));
    source.start_counter("/mnt/db/log");
    source.count();

    let fork = source.fork();
    let snapshot = source.snapshot();
    assert_eq!([fork.count(), fork.count(), source.count()], [2, 3, 2]);
    assert_eq!(fork.created["volumes"][0]["copy"], true);
    assert_eq!(api.get("/v1/volumes/db").expect(200)["attached_to"], json!([source.id]));
    fork.hibernate();
    source.destroy();
    let later = api.create(json!({"volumes": [{"name": "db"}, {"name": "reference"}]}));
    assert_eq!(later.sh("echo second >/mnt/reference/file; tail -n 1 /mnt/db/log"), "2");
    later.destroy();

    api.post("/v1/sandboxes", json!({"from_snapshot": snapshot, "volumes": [{"name": "db"}]})).refused(
        400,
        "invalid_request",
        "copy",
    );
    let clone = api.create(json!({"from_snapshot": snapshot, "volumes": [{"name": "reference", "path": "/now"}]}));
    assert_eq!(clone.count(), 2);
    assert_eq!(clone.sh("cat /mnt/reference/file /now/file"), "first\nsecond");
    assert_eq!(fork.count(), 4);
    assert_eq!(fork.sh("cat /mnt/reference/file"), "first");
    assert_eq!(fork.destroy()["kept"], json!([]));
    assert_eq!(column(&clone.destroy()["kept"], "name"), ["reference"]);
    mayfly(&rig, &["snapshot", "rm", &snapshot]);
    mayfly(&rig, &["volume", "rm", "db", "reference"]);
    assert_eq!(rig.stored_files(), first_size);
    rig.assert_clean();
}

#[test]
fn what_a_writer_synced_survives_its_death_and_no_second_writer_starts_beside_a_survivor() {
    let mut rig = Rig::start(&[]);
    let api = rig.api();
    api.create_volume("data", 64);
    let writer = api.with_volume("data", false);
    writer.sh("echo synced | dd of=/mnt/data/file conv=fsync");
    rig.reboot();
    rig.serve();
    assert_contains(&writer.await_receipt()["notes"].to_string(), "not flushed");
    for reader in in_parallel(2, 2, |_| api.with_volume("data", true)) {
        assert_eq!(reader.sh("cat /mnt/data/file"), "synced");
        reader.destroy();
    }

    let writer = api.with_volume("data", false);
    for step in ["release.vmm", "release.cgroup"] {
        rig.arm(step, "fail");
    }
    writer.delete("").refused(502, "draining", "volume_attachment");
    api.post("/v1/sandboxes", json!({"volumes": [{"name": "data"}]})).refused(409, "conflict", &writer.id);
    for step in ["release.vmm", "release.cgroup"] {
        rig.disarm(step);
    }
    writer.await_receipt();
    api.with_volume("data", false).destroy();

    std::fs::write(rig.data.join("volumes/stray"), "").unwrap();
    assert_eq!(column(&api.post("/v1/audit/repair", Value::Null).expect(200)["removed"], "name"), ["stray"]);
    rig.assert_clean();
}

#[test]
fn nothing_is_written_in_place_of_a_volume_that_cannot_be_mounted() {
    let rig = Rig::start(&[]);
    let api = rig.api();
    api.create_volume("data", 64);
    let create = |path| api.post("/v1/sandboxes", json!({"volumes": [{"name": "data", "path": path}]}));
    create("/etc/passwd/data").refused(500, "create_failed", "/etc/passwd/data");

    let file = std::fs::read_dir(rig.data.join("volumes")).unwrap().next().unwrap().unwrap().path();
    let damage = |offset| std::fs::File::options().write(true).open(&file).unwrap().write_all_at(&[0xff; 32], offset);
    damage(1024).unwrap();
    let sandbox = api.sandbox(create("/data").expect(201));
    sandbox.post("/exec", json!({"cmd": "touch /data/file"})).refused(409, "conflict", "cannot mount");
    sandbox.put_file("path=/data/file", "").refused(409, "conflict", "cannot mount");
    sandbox.destroy();
    damage(1024 + 0x38).unwrap();
    create("/data").refused(500, "create_failed", "cannot mount");
    rig.assert_no_machines();
}

#[test]
fn a_volume_that_is_cloned_during_an_upload_has_no_part_of_it() {
    let rig = Rig::start(&[]);
    let api = rig.api();
    api.create_volume("data", 64);
    let writer = api.with_volume("data", false);
    let (mut sender, body) = UnixStream::pair().unwrap();

    std::thread::scope(|scope| {
        let upload = scope.spawn(|| writer.put_file("path=/mnt/data/file", reqwest::blocking::Body::new(body)));
        sender.write_all(&vec![1; 1 << 20]).unwrap();
        until("the upload has begun", || writer.succeeds("ls -l /proc/1/fd | grep /mnt/data/."));
        api.post("/v1/volumes", json!({"name": "clone", "from_volume": "data"})).expect(201);
        drop(sender);
        assert_eq!(upload.join().unwrap().expect(200)["size"], 1 << 20);
    });
    assert_eq!(writer.sh("ls -A /mnt/data"), "file");
    // The clone has the upload as a file that was deleted while open, which a reader cannot free by itself.
    assert_eq!(api.with_volume("clone", true).sh("ls -A /mnt/clone"), "");
}
