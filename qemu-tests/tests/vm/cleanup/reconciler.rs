//! Releases that fail, repairs, and a full disk.

use mayfly_qemu_tests::{Internet, Rig, assert_contains, until};
use serde_json::json;

use crate::support::cli::mayfly;
use crate::support::faults::{plant_strays, steps_of};
use crate::support::json::column;

#[test]
fn each_release_that_fails_drains_alone_and_ends_unasked() {
    let mut rig = Rig::start(&[]);
    Internet::attach(&rig);
    let furnished = |rig: &Rig| {
        let sandbox = rig.create();
        sandbox.post("/resources", json!({"name": "db", "destroy": {"url": "http://web.test/"}})).expect(201);
        sandbox.post("/keys", json!({})).expect(201);
        sandbox
    };
    let first = furnished(&rig);
    let steps = steps_of(&rig, || first.destroy());
    let kinds: Vec<_> = steps.iter().filter_map(|step| step.strip_prefix("release.")).collect();
    assert_eq!(kinds.len(), 7, "{steps:?}");

    for kind in &kinds {
        let sandbox = furnished(&rig);
        let step = format!("release.{kind}");
        rig.arm(&step, "fail");
        let reply = sandbox.delete("");
        reply.refused(502, "draining", kind);
        for resource in reply.expect(502)["resources"].as_array().unwrap() {
            let expected =
                if resource["kind"] == *kind { json!(["failed", "injected fault"]) } else { json!(["released", null]) };
            assert_eq!(json!([resource["outcome"], resource["error"]]), expected, "{resource}");
        }
        assert_eq!(column(&rig.api().get("/v1/audit").expect(200)["draining"], "kind"), [*kind]);
        if *kind == "cgroup" {
            rig.kill();
            rig.serve();
        }
        assert_eq!(sandbox.get("").expect(200)["status"], "draining");
        rig.disarm(&step);
        assert_eq!(sandbox.await_receipt()["reason"], "requested");
        rig.assert_no_machines();
    }

    // These are the ledger's own steps. What cannot be recorded is not reported as done.
    for step in steps.iter().filter(|step| step.starts_with("commit.")) {
        let sandbox = furnished(&rig);
        rig.arm(step, "fail");
        assert_eq!(sandbox.delete("").expect(502)["status"], "draining", "{step}");
        assert_eq!(rig.api().get("/v1/audit").expect(200)["clean"], false, "{step}");
        rig.disarm(step);
        sandbox.await_receipt();
    }
    rig.assert_no_machines();
    rig.assert_clean();
}

#[test]
fn a_repair_removes_what_is_ours_and_nothing_else() {
    let rig = Rig::start(&["--reconcile-seconds", "1"]);
    let broken = rig.create();
    let healthy = rig.create();
    let data = rig.data.display();
    let scratch = rig.scratch.display();
    let instance = rig.instance();
    let mut stray = plant_strays(&rig);
    // Another instance's VMM and link, a program that merely mentions our name, and a link out of our directory.
    let mut foreign = rig.command("qemu-system-x86_64");
    let mut foreign = foreign
        .args(["-name", "mayfly-00000000-mstray", "-machine", "none", "-nodefaults", "-display", "none"])
        .spawn()
        .unwrap();
    let mut mention = rig
        .command("sh")
        .args(["-c", "read line", "-name", &format!("mayfly-{instance}-mstray")])
        .stdin(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    rig.sh(&format!(
        "ip link add mf00000000-0001 type veth peer name foreignend; mkdir {scratch}/theirs; touch {scratch}/theirs/disk
         ln -s {scratch}/theirs {data}/machines/link; touch {data}/notes {data}/machines/$'\\xff'"
    ));
    let machine = std::fs::read_to_string(rig.vmms()[0].join("cmdline")).unwrap();
    rig.sh(&format!("rm {data}/machines/{}/disk; nft flush ruleset", &machine.split('\0').nth(2).unwrap()[16..]));

    // The timer reports orphans and restores the firewall, but removes nothing.
    until("the timer has seen it all", || {
        let log = rig.log();
        ["kind=\"vmm\"", "a resource is missing", "loading the firewall table"].iter().all(|part| log.contains(part))
            && rig.vmms().len() == 4
    });
    assert_eq!(rig.api().get("/v1/audit").expect(200)["orphans"].as_array().unwrap().len(), 6);

    assert_contains(&mayfly(&rig, &["audit", "--repair"]), &format!("Ended sandbox {}", broken.id));
    assert!(!stray.wait().unwrap().success());
    assert_eq!(broken.await_receipt()["reason"], "resource_lost");
    assert_eq!(healthy.sh("echo fine"), "fine");
    rig.sh(&format!("ip link show mf00000000-0001; test -e {scratch}/theirs/disk -a -e {data}/notes"));
    assert!(foreign.try_wait().unwrap().is_none());
    assert!(mention.try_wait().unwrap().is_none());
    drop(rig);
    foreign.wait().unwrap();
    mention.wait().unwrap();
}

#[test]
fn on_a_full_disk_creates_fail_clearly_and_destroys_still_work() {
    let mut rig = Rig::seeded(&["--reserve-disk-mb", "0", "--meter-seconds", "1"]);
    let data = rig.data.display().to_string();
    let disk = rig.use_small_disk(700);
    rig.serve();
    let sandboxes = [(); 3].map(|()| rig.api().create(json!({"secret_env": {"A": "secret"}})));

    // What a destroy frees is taken again at once, as a busy neighbour would take it.
    disk.fill();
    rig.api().post("/v1/sandboxes", json!({})).refused(503, "host_full", "disk");
    rig.api().post("/v1/keys", json!({})).refused(503, "host_full", "disk is full");
    sandboxes[0].spawn(json!({"cmd": "head -c 5M /dev/urandom > /big && sync /big"}));
    until("its guest waits for room", || sandboxes[0].status() == "paused");
    sandboxes[0].destroy();
    disk.fill();
    rig.kill();
    rig.serve();
    for sandbox in &sandboxes[1..] {
        disk.fill();
        assert!(sandbox.destroy()["usage"]["cpu_ms"].as_u64() > Some(0));
    }
    rig.assert_no_machines();
    rig.assert_clean();

    disk.free();
    assert_eq!(rig.create().sh("echo room"), "room");
    rig.kill();
    let copy = tempfile::tempdir().unwrap();
    rig.sh(&format!("cp {data}/ledger.db {data}/ledger.db-wal {:?}", copy.path()));
    let ledger = rusqlite::Connection::open(copy.path().join("ledger.db")).unwrap();
    let ask = |sql| ledger.query_row(sql, [], |row| row.get::<_, String>(0)).unwrap();
    assert_eq!([ask("PRAGMA integrity_check"), ask("SELECT '' || count(confirmed_at) FROM sandboxes")], ["ok", "3"]);
}
