//! A host that is short of disk: guests wait, nothing is lost, and what cannot fit is refused.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use mayfly_qemu_tests::{Api, Reply, Rig, Sandbox, SmallDisk, assert_contains, until};
use reqwest::blocking::Body;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::cli::mayfly;
use crate::support::json::column;

fn small_host(size_mb: u64, flags: &[&str]) -> (Rig, SmallDisk) {
    let mut rig = Rig::seeded(flags);
    let disk = rig.use_small_disk(size_mb);
    rig.serve();
    (rig, disk)
}

/// Gives 3 MB that no filesystem can take for a hole.
fn content() -> Vec<u8> {
    (0..3_000_000u32).map(|index| (index.wrapping_mul(2_654_435_761) >> 24) as u8).collect()
}

/// Checks a file as its drive has it, and not as the guest's memory does.
#[track_caller]
fn assert_whole(sandbox: &Sandbox, path: &str) {
    let found = sandbox.sh(&format!("sync; echo 3 >/proc/sys/vm/drop_caches; sha256sum <{path}"));
    assert_eq!(found, format!("{}  -", hex::encode(Sha256::digest(content()))));
}

fn await_stall(sandbox: &Sandbox) {
    until("its guest is stalled", || sandbox.get("").expect(200)["stall"]["cause"] == "host_disk_full");
    assert_eq!(sandbox.status(), "paused");
}

fn actions(sandbox: &Sandbox) -> Vec<String> {
    column(&sandbox.api.get(&format!("/v1/events?subject={}", sandbox.id)).expect(200), "action")
}

fn disk_check(api: &Api) -> Value {
    api.list("/v1/doctor").into_iter().find(|check| check["name"] == "disk").unwrap()
}

#[test]
fn guests_wait_for_a_full_disk_and_every_answered_write_is_whole() {
    let (mut rig, disk) = small_host(2000, &["--reserve-disk-mb", "100"]);
    let api = rig.api();
    api.create_volume("data", 64);
    let on_volume = api.with_volume("data", false);
    let on_root = rig.create();
    on_volume.sh("true");

    disk.fill();
    on_root.put_file("path=/file", content()).expect(200);
    on_root.spawn(json!({"cmd": "sync"}));
    await_stall(&on_root);
    rig.kill();
    rig.serve();
    await_stall(&on_root);

    std::thread::scope(|scope| {
        let upload = scope.spawn(|| on_volume.put_file("path=/mnt/data/file", content()));
        await_stall(&on_volume);
        let call = scope.spawn(|| on_root.sh("echo waited"));
        assert_contains(&mayfly(&rig, &["ls"]), "paused (host_disk_full)");
        assert_contains(&api.get("/metrics").text, "mayfly_stalled_sandboxes 2\n");
        assert_eq!(disk_check(&api)["verdict"], "failed");
        on_volume.post("/snapshots", Value::Null).refused(503, "host_full", "disk");
        assert!(!upload.is_finished(), "a write to a volume was answered before it was on the host's disk");

        disk.free();
        upload.join().unwrap().expect(200);
        assert_eq!(call.join().unwrap(), "waited");
    });

    for (sandbox, path) in [(&on_volume, "/mnt/data/file"), (&on_root, "/file")] {
        assert_whole(sandbox, path);
        assert!(!sandbox.sh("dmesg").contains("error"));
        assert_eq!(sandbox.get("").expect(200)["stall"], Value::Null);
        until("its events tell", || actions(sandbox).contains(&"sandbox.unstalled".into()));
        assert!(actions(sandbox).contains(&"sandbox.stalled".into()));
    }
    assert_eq!(disk_check(&api)["verdict"], "ok");
    assert_contains(&rig.log(), "disk is full");
    rig.assert_clean();
}

#[test]
#[ignore = "it takes a minute or more: run `./dev slow-tests`"]
fn a_long_stall_refuses_new_calls_keeps_open_ones_and_ends_no_writer_of_a_volume() {
    let (rig, disk) = small_host(2000, &["--reserve-disk-mb", "100"]);
    let api = rig.api();
    api.create_volume("data", 64);
    let timed = rig.create();
    let idle = api.create(json!({"ttl_seconds": 30, "volumes": [{"name": "data"}]}));
    idle.put_file("path=/run/file", content()).expect(200);

    disk.fill();
    idle.spawn(json!({"cmd": "cp /run/file /mnt/data/file; sync"}));
    let script = "head -c 3M /dev/urandom >/file; sync; echo done";
    std::thread::scope(|scope| {
        let open_call = scope.spawn(|| timed.exec(json!({"cmd": script, "timeout_seconds": 25})));
        await_stall(&timed);
        await_stall(&idle);
        // Together these outlast the command's time limit, and the other sandbox's idle time.
        timed.post("/exec", json!({"cmd": "true"})).refused(503, "host_full", "goes on by itself");
        timed.post("/resume", Value::Null).refused(503, "host_full", "goes on by itself");
        assert_eq!(idle.status(), "paused");

        disk.free();
        assert_eq!(open_call.join().unwrap()["stdout"], "done\n");
    });

    until("its clock is right again", || {
        let guest: i64 = timed.sh("date +%s").parse().unwrap();
        (jiff::Timestamp::now().as_second() - guest).abs() < 10
    });
    assert_eq!(idle.await_receipt()["notes"], json!([]));
    assert_whole(&api.with_volume("data", true), "/mnt/data/file");
}

/// Firecracker cannot hold a write, and nor can a QEMU that was started as the first release started it.
#[test]
#[ignore = "it is left out to keep `./dev test` quick: run `./dev slow-tests`"]
fn a_guest_whose_vmm_cannot_hold_a_write_is_stalled_before_the_disk_is_full() {
    let mut rig = Rig::seeded(&["--reserve-disk-mb", "400"]);
    let program = rig.scratch.join("bin/qemu");
    let script = "#!/bin/bash\nexec /usr/bin/qemu-system-x86_64 \"${@//werror=enospc/werror=report}\"\n";
    mayfly_qemu_tests::write_files(&rig.scratch, &[("bin/qemu", script)]);
    std::fs::set_permissions(&program, PermissionsExt::from_mode(0o755)).unwrap();
    rig.flags.extend(["--qemu".into(), program.display().to_string()]);
    let disk = rig.use_small_disk(2000);
    rig.serve();
    let sandbox = rig.create();
    sandbox.put_file("path=/run/file", content()).expect(200);

    rig.api().create_volume("data", 64);
    let ending = rig.api().with_volume("data", false);
    ending.put_file("path=/run/file", content()).expect(200);
    ending.sh("cp /run/file /mnt/data/file");

    disk.leave(220);
    let writer = sandbox.spawn(json!({"cmd": "for n in $(seq 90); do cp /run/file /file$n && sync || exit; done"}));
    await_stall(&sandbox);
    assert!(disk.free_mb() > 100);
    await_stall(&ending);
    assert_eq!(ending.destroy()["notes"], json!([]), "it may use the room that is left to flush");

    disk.free();
    until("it has written all", || sandbox.get(&writer).expect(200)["exit"]["exit_code"] == 0);
    assert_whole(&sandbox, "/file90");
    assert_whole(&rig.api().with_volume("data", true), "/mnt/data/file");
    assert!(!sandbox.sh("dmesg").contains("error"));
}

#[test]
#[ignore = "it is left out to keep `./dev test` quick: run `./dev slow-tests`"]
fn without_overcommit_nothing_is_promised_twice_and_guests_can_fill_what_they_were() {
    let (mut rig, disk) = small_host(1100, &["--reserve-disk-mb", "100", "--disk-overcommit", "1"]);
    let api = rig.api();
    let volume = |name: &str, size_mb: u64| api.post("/v1/volumes", json!({"name": name, "size_mb": size_mb}));
    let small = json!({"disk_mb": 64, "volumes": [{"name": "data"}]});
    volume("vast", 20_000).refused(400, "impossible_size", "`size_mb`");
    volume("data", 200).expect(201);
    let sandbox = api.create(small);

    let mut left = 1000;
    while volume("rest", left).status != 201 {
        left -= 10;
    }
    rig.kill();
    rig.serve();
    volume("more", 30).refused(503, "host_full", "may be promised");
    api.send("PATCH", "/v1/volumes/rest", json!({"size_mb": left + 30})).refused(503, "host_full", "may be promised");
    api.post("/v1/sandboxes", json!({"disk_mb": 64})).refused(503, "host_full", "may be promised");

    sandbox.sh("for file in /full /mnt/data/full; do dd if=/dev/zero of=$file bs=1M; done; sync");
    sandbox.post("/snapshots", Value::Null).refused(503, "host_full", "the host is full");
    assert!(disk.free_mb() >= 100 + left - 30, "{} MiB is free, and {left} is promised", disk.free_mb());
    assert!(!actions(&sandbox).contains(&"sandbox.stalled".into()));

    // What the guest has written does not count twice.
    api.delete("/v1/volumes/rest").expect(204);
    volume("again", left - 20).expect(201);
}

#[test]
#[ignore = "it is left out to keep `./dev test` quick: run `./dev slow-tests`"]
fn a_save_that_cannot_fit_never_starts_and_one_that_meets_a_full_disk_says_so() {
    let (rig, disk) = small_host(2000, &["--reserve-disk-mb", "100"]);
    let sandbox = rig.create();
    sandbox.start_counter("/log");
    sandbox.sh("head -c 60M /dev/urandom >/large; sync");

    disk.leave(150);
    let steps_before = rig.steps().len();
    for operation in ["/snapshots", "/fork", "/hibernate"] {
        sandbox.post(operation, Value::Null).refused(503, "host_full", "this may need");
    }
    assert!(!rig.steps()[steps_before..].contains(&"flushed".into()));
    disk.free();

    for step in ["capture", "store"] {
        let steps_before = rig.steps().len();
        rig.arm(step, "stall");
        std::thread::scope(|scope| {
            let snapshot = scope.spawn(|| sandbox.post("/snapshots", Value::Null));
            until("the save has come so far", || rig.steps()[steps_before..].contains(&step.into()));
            disk.fill();
            rig.disarm(step);
            snapshot.join().unwrap().refused(503, "host_full", "No space left");
        });
        disk.free();
    }
    assert_eq!(sandbox.count(), 1);
    rig.assert_clean();
}

#[test]
#[ignore = "it is left out to keep `./dev test` quick: run `./dev slow-tests`"]
fn a_disk_that_is_low_on_room_costs_caches_and_spares_first_and_says_so() {
    let (rig, disk) = small_host(2000, &["--reserve-disk-mb", "200", "--pool", "started"]);
    let api = rig.api();
    let source = rig.create();
    let snapshot = source.snapshot();
    source.destroy();
    api.restore(&snapshot).destroy();
    rig.create().destroy();
    let metric = |line: &str| api.get("/metrics").text.contains(line);
    let cached = || rig.sh(&format!("find {:?}/store/o*/ -path '*/images/*'", rig.data));
    until("there is a spare", || metric("mayfly_spares 1\n"));
    assert_ne!(cached(), "");

    disk.leave(230);
    until("they are given up", || metric("mayfly_spares 0\n") && cached().is_empty());
    assert!(metric("mayfly_disk_low 1\n"));
    assert_eq!(disk_check(&api)["verdict"], "warning");
    assert_contains(&rig.log(), "low on room");

    disk.free();
    assert_eq!(api.restore(&snapshot).sh("echo whole"), "whole");
}

#[test]
#[ignore = "it is left out to keep `./dev test` quick: run `./dev slow-tests`"]
fn an_organizations_uploads_leave_room_for_the_others() {
    let (rig, disk) = small_host(1200, &["--reserve-disk-mb", "128"]);
    let other = rig.new_org("other");
    let upload = |api: &Api, body: Body| {
        let request = api.request("POST", "/v1/prebuilds/directory?name=app").body(body);
        Reply::read(request.send().unwrap()).unwrap()
    };
    let megabytes = |count: usize| vec![1; count << 20];
    let (mut sender, unfinished) = UnixStream::pair().unwrap();

    // The disk stays above twice its reserve, so that no cache is given up to make room.
    disk.leave(448);
    std::thread::scope(|scope| {
        let first = scope.spawn(|| upload(&rig.api(), Body::new(unfinished)));
        sender.write_all(&megabytes(150)).unwrap();
        until("the first upload is on the disk", || disk.free_mb() <= 300);
        let second = upload(&rig.api(), megabytes(20).into());
        let of_another = upload(&other, megabytes(20).into());
        drop(sender);

        second.refused(429, "quota_exceeded", "uploads");
        of_another.expect(201);
        first.join().unwrap().expect(201);
    });
}

#[test]
#[ignore = "it is left out to keep `./dev test` quick: run `./dev slow-tests`"]
fn a_persistent_sandbox_that_a_stop_cannot_hibernate_runs_on_and_after_a_reboot_has_its_disk() {
    let (mut rig, disk) = small_host(2000, &["--reserve-disk-mb", "100", "--on-stop", "destroy"]);
    rig.api().create_volume("data", 64);
    let request = json!({"persistent": true, "env": {"KEPT": "yes"}, "volumes": [{"name": "data"}]});
    let sandbox = rig.api().create(request);
    let passing = rig.create();
    sandbox.start_counter("/log");
    for path in ["/file", "/mnt/data/file"] {
        sandbox.put_file(&format!("path={path}"), content()).expect(200);
    }
    sandbox.sh("head -c 30M /dev/urandom >/large; sync");

    disk.leave(20);
    rig.stop();
    rig.serve();
    assert_eq!(passing.await_receipt()["reason"], "supervisor_stopped");
    assert_eq!(sandbox.count(), 1);
    assert!(actions(&sandbox).contains(&"sandbox.hibernate_failed".into()));

    sandbox.post("/pause", Value::Null).expect(204);
    rig.stop();
    for _ in 0..2 {
        rig.reboot();
        rig.mount_small_disk();
        rig.serve();
        assert_eq!(sandbox.status(), "hibernated");
        sandbox.post("/exec", json!({"cmd": "true"})).refused(503, "host_full", "disk");
        rig.assert_clean();
        rig.stop();
    }

    rig.reboot();
    rig.mount_small_disk().free();
    rig.serve();
    assert_whole(&sandbox, "/file");
    assert_whole(&sandbox, "/mnt/data/file");
    assert_eq!(sandbox.sh("echo $KEPT; cat /log"), "yes\n1");
    assert_eq!(sandbox.get("").expect(200)["boot_mode"], "cold");
    assert!(actions(&sandbox).contains(&"sandbox.disk_kept".into()));
    sandbox.destroy();
    rig.assert_no_machines();
    rig.assert_clean();
}
