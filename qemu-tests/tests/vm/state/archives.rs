//! Export and import, backup and restore.

use std::path::Path;

use mayfly_qemu_tests::{Bucket, Internet, Reply, Rig, assert_contains, program, succeeded, until};
use serde_json::{Value, json};

use crate::support::cli::mayfly;
use crate::support::hosts::tier_now;
use crate::support::json::column;

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

/// Runs `work` against a second supervisor, on a host of its own.
fn elsewhere(work: impl FnOnce() + Send) {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap());
}

/// The archive unpacked, changed by `script`, and packed again in its order. `list` has the entries' names.
fn repacked(rig: &Rig, archive: &Path, script: &str) -> Vec<u8> {
    let work = rig.scratch.join("repack");
    rig.sh(&format!(
        "rm -rf {work:?}; mkdir {work:?}; cd {work:?}; tar --zstd -xvf {archive:?} >list; {script}
         tar --format=ustar -cT list | zstd -1 >out"
    ));
    std::fs::read(work.join("out")).unwrap()
}

#[test]
fn an_export_runs_on_another_supervisor_and_a_bad_one_leaves_nothing() {
    let rig = Rig::start(&[]);
    rig.api().create_volume("data", 64);
    let source = rig.api().create(json!({"secret_env": {"TOKEN": "hunter2"}, "volumes": [{"name": "data"}]}));
    source.start_counter("/mnt/data/log");
    source.sh("head -c 3M /dev/urandom >/mnt/data/file");
    source.count();
    let [snapshot, volume] = &["snapshot.tar.zst", "volume.tar.zst"].map(|name| rig.scratch.join(name));
    mayfly(&rig, &["snapshot", "export", &source.snapshot(), text(snapshot)]);
    source.count();
    mayfly(&rig, &["volume", "export", "data", text(volume)]);
    assert_eq!(source.count(), 3);
    source.destroy();

    elsewhere(|| {
        let mut other = Rig::start(&[]);
        let api = other.api();
        let first_size = other.stored_files();
        let import = |kind: &str, bytes: Vec<u8>| {
            Reply::read(api.request("POST", &format!("/v1/imports/{kind}")).body(bytes).send().unwrap()).unwrap()
        };
        let [whole, small] = [snapshot, volume].map(|path| std::fs::read(path).unwrap());
        let first_chunk = "$(grep -m 1 ^chunks/ list)";
        for (kind, bytes, cause) in [
            ("snapshot", whole[..whole.len() - 9].into(), "cut short"),
            ("snapshot", repacked(&other, snapshot, &format!("echo >{first_chunk}")), "altered"),
            // This host has that chunk, and its digest alone must not be enough.
            ("snapshot", repacked(&other, snapshot, &format!("sed -i \"\\,{first_chunk},d\" list")), "lacks chunk"),
            ("snapshot", small.clone(), "no snapshot"),
            ("volume", small[..small.len() / 2].into(), "cut short"),
            ("volume", repacked(&other, volume, "sed -i s/data/else/ mayfly.json"), "checksum"),
            ("volume", repacked(&other, volume, "sed -i 's,\"data\",\"../x\",' mayfly.json"), "`name`"),
            ("volume", b"plain text".into(), "no archive"),
        ] {
            import(kind, bytes).refused(400, "invalid_request", cause);
            assert_eq!(other.stored_files(), first_size, "{cause}");
        }
        import("volume", repacked(&other, volume, "truncate -s 2G volume/0")).refused(413, "too_large", "volume/0");
        other.stop();
        other.flags = ["--max-import-mb", "2"].map(Into::into).into();
        other.serve();
        for (kind, path) in [("snapshot", snapshot), ("volume", volume)] {
            let output = other.cli(&[kind, "import", text(path)]).output().unwrap();
            assert_contains(&String::from_utf8_lossy(&output.stderr), "`max_import_mb`");
        }
        assert_eq!(api.list("/v1/kept"), Vec::<Value>::new());
        assert_eq!(other.stored_files(), first_size);
        other.assert_clean();

        other.stop();
        other.flags.clear();
        other.serve();
        let member = other.api_with(&mayfly(&other, &["key", "create"]));
        member.post("/v1/imports/snapshot", Value::Null).refused(403, "forbidden", "admin");
        let clone = api.restore(&mayfly(&other, &["snapshot", "import", text(snapshot)]));
        assert_eq!(clone.count(), 2);
        assert_eq!(clone.sh("echo $TOKEN"), "hunter2");
        let once = || {
            member.request("POST", "/v1/imports/volume?name=moved").header("Idempotency-Key", "a").body(small.clone())
        };
        let first = Reply::read(once().send().unwrap()).unwrap().expect(201);
        let again = Reply::read(once().send().unwrap()).unwrap().expect(201);
        assert_eq!(first, again);
        assert_eq!(first["size_mb"], 64);
        assert_eq!(api.with_volume("moved", false).sh("cat /mnt/moved/log; wc -c </mnt/moved/file"), "1\n2\n3145728");
    });
}

#[test]
#[ignore = "it takes a minute or more: run `./dev slow-tests`"]
fn a_backup_taken_under_load_restores_with_its_secrets_and_volumes_whole() {
    let mut rig = Rig::seeded(&[]);
    let _internet = Internet::attach(&rig);
    let bucket = Bucket::attach(&mut rig);
    rig.serve();
    let api = rig.api();
    for name in ["asleep", "busy"] {
        api.create_volume(name, 128);
    }
    let hibernated = api.create(json!({"secret_env": {"TOKEN": "hunter2"}, "volumes": [{"name": "asleep"}]}));
    let destroy = json!({"url": "http://web.test/db", "headers": {"Authorization": "Bearer sealed"}});
    hibernated.post("/resources", json!({"name": "db", "destroy": destroy})).expect(201);
    hibernated.start_counter("/mnt/asleep/log");
    hibernated.count();
    hibernated.hibernate();
    if bucket.is_some() {
        tier_now(&rig);
    }
    let busy = api.with_volume("busy", false);
    let snapshot = busy.snapshot();
    busy.spawn(
        json!({"cmd": "cd /mnt/busy; i=0; while :; do i=$((i + 1)); seq $i >new; mv new file; echo $i >>log; done"}),
    );
    until("it is writing", || busy.succeeds("test -s /mnt/busy/log"));

    let [backup, key] = &["backup.tar.zst", "master.key"].map(|name| rig.scratch.join(name));
    std::thread::scope(|scope| {
        let taking = scope.spawn(|| mayfly(&rig, &["backup", text(backup)]));
        while !taking.is_finished() {
            let passing = rig.create();
            passing.snapshot();
            passing.delete("?snapshots=delete").expect(200);
        }
    });
    mayfly(&rig, &["backup", "--key", text(key)]);
    let written: u64 = busy.sh("pkill -f 'se[q] '; wc -l </mnt/busy/log").parse().unwrap();

    elsewhere(|| {
        let mut other = Rig::empty(&[]);
        let internet = Internet::attach(&other);
        let restore = |backup: &Path, key: &Path, more: &[&str]| {
            let mut command = other.command(program("mayflyd"));
            command
                .args(["restore", text(backup), "--data-dir", text(&other.data), "--master-key-file", text(key)])
                .args(more);
            command
        };
        let [short, wrong] = &["short", "wrong"].map(|name| other.scratch.join(name));
        other.sh(&format!("head -c 3M {backup:?} >{short:?}; umask 77; openssl rand -hex 32 >{wrong:?}"));
        for (backup, key, cause) in
            [(short, key, "cut short"), (backup, wrong, "master key"), (backup, key, "--outside-resources")]
        {
            assert_contains(&String::from_utf8_lossy(&restore(backup, key, &[]).output().unwrap().stderr), cause);
            assert_eq!(std::fs::read_dir(&other.data).unwrap().count(), 0);
        }
        succeeded(&mut restore(backup, key, &["--outside-resources", "release"]));
        assert_contains(&String::from_utf8_lossy(&restore(backup, key, &[]).output().unwrap().stderr), "not empty");
        std::fs::write(other.data.join("admin.key"), &api.key).unwrap();
        other.serve();

        let api = other.api();
        let hibernated = api.sandbox(hibernated.created.clone());
        let busy = api.sandbox(busy.created.clone());
        assert_eq!(busy.await_receipt()["reason"], "host_rebooted");
        let reader = api.with_volume("busy", true);
        let check = "cd /mnt/busy; n=$(wc -l <log); seq $n | cmp - log && seq $(wc -l <file) | cmp - file && echo $n";
        assert!((1..=written).contains(&reader.sh(check).parse().unwrap()));
        assert_eq!(hibernated.count(), 2);
        assert_eq!(hibernated.fork().sh("echo $TOKEN"), "hunter2");
        api.restore(&snapshot).destroy();
        hibernated.destroy();
        assert!(internet.requests()[0].headers.iter().any(|header| header.ends_with("Bearer sealed")));
        assert_eq!(api.post("/v1/store/verify", Value::Null).expect(200)["damaged"], json!([]));
        other.assert_clean();
    });

    // The restored supervisor has touched nothing of this one's.
    assert_eq!(hibernated.count(), 2);
    assert_eq!(column(&api.get("/v1/sandboxes").expect(200), "id").len(), 2);
    rig.assert_clean();
}

#[test]
#[ignore = "it is left out to keep `./dev test` quick: run `./dev slow-tests`"]
fn a_restored_volume_keeps_its_rule_and_has_a_reprieve_that_no_edit_cancels() {
    let rig = Rig::start(&[]);
    mayfly(&rig, &["org", "retention", "default", "--volumes", "7d"]);
    rig.api().create_volume("data", 16);
    let [backup, key] = &["backup", "key"].map(|name| rig.scratch.join(name));
    mayfly(&rig, &["backup", text(backup)]);
    mayfly(&rig, &["backup", "--key", text(key)]);
    let admin_key = rig.api().key;

    elsewhere(|| {
        let mut other = Rig::empty(&[]);
        let mut restore = other.command(program("mayflyd"));
        succeeded(restore.args([
            "restore",
            text(backup),
            "--data-dir",
            text(&other.data),
            "--master-key-file",
            text(key),
        ]));
        std::fs::write(other.data.join("admin.key"), &admin_key).unwrap();
        other.serve();
        let api = other.api();
        let expiry = || {
            let volume = api.get("/v1/volumes/data").expect(200);
            volume["expires_at"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap()
        };

        let reprieve = expiry();
        api.with_volume("data", false).destroy();
        assert!(expiry() > reprieve);
        mayfly(&other, &["volume", "set", "data", "--expires", "1h"]);
        assert_eq!(expiry(), reprieve);
    });
}
