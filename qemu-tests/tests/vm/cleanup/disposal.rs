//! Receipts, the audit, and the absence of residue.

use std::thread;

use mayfly_qemu_tests::{Rig, assert_contains, eventually, in_parallel, until};
use serde_json::json;

use crate::support::faults::{plant_strays, steps_of};
use crate::support::json::column;

#[test]
fn a_destroy_gives_the_same_receipt_every_time() {
    let rig = Rig::start(&[]);
    let sandbox = rig.create();
    sandbox.sh("true");
    let receipts = in_parallel(3, 3, |_| sandbox.destroy());
    let receipt = sandbox.get("/receipt").expect(200);
    assert!(receipts.iter().all(|other| *other == receipt));
    assert_eq!(sandbox.delete("?snapshots=delete").expect(200), receipt);

    assert_eq!(column(&receipt["resources"], "kind"), ["vmm", "cgroup", "network_slot", "disk", "directory"]);
    assert_eq!(column(&receipt["resources"], "outcome"), ["released"; 5]);
    assert_eq!(
        json!([receipt["reason"], receipt["kept"], receipt["usage"]["egress_bytes"]]),
        json!(["requested", [], 0])
    );
    assert!(receipt["confirmed_at"].is_string());
    assert!(
        ["cpu_ms", "memory_mib_seconds"].iter().all(|figure| receipt["usage"][figure].as_u64() > Some(0)),
        "{receipt}"
    );
    sandbox.get("").refused(404, "not_found", "destroyed");
    rig.api().delete("/v1/sandboxes/never").refused(404, "not_found", "never");
}

#[test]
#[ignore = "it takes a minute or more: run `./dev slow-tests`"]
fn two_hundred_cycles_leave_the_host_as_it_was() {
    // With this many spares the pool never grows, so it can be counted with all the rest.
    let rig = Rig::start(&["--spare-slots", "24"]);
    let cycle = |number: usize| {
        let sandbox = rig.create();
        assert_eq!(sandbox.sh(&format!("echo {number}")), number.to_string());
        sandbox.destroy();
    };
    cycle(0);
    let before = rig.settled_census();
    let living = rig.create();
    let during = rig.census();
    assert!(during.processes.len() > before.processes.len());
    assert!(during.cgroups.len() > before.cgroups.len());
    assert!(during.files != before.files);
    assert!(during.links != before.links);
    assert!(during.descriptors != before.descriptors);
    living.destroy();

    assert_eq!(in_parallel(200, 8, cycle).len(), 200);
    rig.assert_census(&before);
    rig.assert_clean();
}

#[test]
fn strays_and_missing_resources_show_in_the_audit() {
    let rig = Rig::start(&["--reconcile-seconds", "3600"]);
    let sandbox = rig.create();
    rig.assert_clean();
    let mut vmm = plant_strays(&rig);
    let audit = eventually("all the strays show", || {
        Some(rig.api().get("/v1/audit").expect(200))
            .filter(|audit| column(&audit["orphans"], "kind").len() == 4)
            .ok_or(())
    });
    assert_eq!(audit["clean"], false);
    assert_eq!(column(&audit["orphans"], "kind"), ["vmm", "cgroup", "network_slot", "directory"]);
    assert_eq!(rig.cli(&["audit"]).output().unwrap().status.code(), Some(1));

    rig.sh(&format!("rm {}/machines/*/disk; nft flush ruleset", rig.data.display()));
    let missing = &rig.api().get("/v1/audit").expect(200)["missing"];
    assert_eq!(column(missing, "kind"), ["disk", "firewall"]);
    assert_eq!(missing[0]["holder"], sandbox.id);
    assert_eq!(column(&sandbox.destroy()["resources"], "outcome")[3], "already_absent");
    rig.signal(&rig.vmms()[0], "KILL");
    vmm.wait().unwrap();
}

#[test]
fn a_release_that_really_fails_gives_502_and_draining() {
    let rig = Rig::start(&[]);
    let sandbox = rig.create();
    let obstacle = rig.sh(&format!(
        "cd {}/machines/*; mkdir busy; mount -t tmpfs x busy; touch busy/theirs; realpath busy",
        rig.data.display()
    ));

    let reply = sandbox.delete("");
    reply.refused(502, "draining", "directory");
    let receipt = reply.expect(502);
    assert_eq!(json!([receipt["status"], receipt["confirmed_at"]]), json!(["draining", null]));
    assert_eq!(column(&receipt["resources"], "outcome"), ["released", "released", "released", "released", "failed"]);
    assert_contains(receipt["resources"][4]["error"].as_str().unwrap(), "mounted");
    assert_eq!(column(&rig.api().get("/v1/sandboxes").expect(200), "status"), ["draining"]);
    sandbox.post("/exec", json!({"cmd": "true"})).refused(410, "sandbox_ended", "destroyed");
    let audit = rig.api().get("/v1/audit").expect(200);
    assert_eq!(audit["clean"], false);
    assert_eq!(column(&audit["draining"], "holder"), [sandbox.id.as_str()]);
    assert_eq!(rig.cli(&["rm", &sandbox.id]).output().unwrap().status.code(), Some(1));

    rig.sh(&format!("cd /; test -e {0}/theirs; umount {0}", obstacle.trim()));
    assert_eq!(sandbox.destroy()["reason"], "requested");
    rig.assert_no_machines();
    rig.assert_clean();
}

/// The steps of a create at which it waits for something other than the ledger.
fn waits_of_create(rig: &Rig) -> Vec<String> {
    let mut sandbox = None;
    let mut steps = steps_of(rig, || sandbox = Some(rig.create()));
    sandbox.unwrap().destroy();
    steps.retain(|step| !step.starts_with("commit"));
    assert!(steps.len() >= 7, "{steps:?}");
    steps
}

fn stalled_sandbox(rig: &Rig, step: &str) -> mayfly_qemu_tests::Sandbox {
    until("the create has stalled", || {
        rig.steps().iter().rev().find(|seen| !seen.starts_with("commit")).is_some_and(|last| last == step)
    });
    rig.api().sandbox(rig.api().list("/v1/sandboxes?status=creating").remove(0))
}

#[test]
fn a_create_that_stalls_anywhere_can_be_destroyed_or_walked_away_from() {
    let rig = Rig::start(&[]);
    for step in waits_of_create(&rig) {
        rig.arm(&step, "stall");
        thread::scope(|scope| {
            let create = scope.spawn(|| rig.api().post("/v1/sandboxes", json!({})));
            stalled_sandbox(&rig, &step).destroy();
            create.join().unwrap().refused(410, "sandbox_ended", "destroyed on request");
        });
        rig.assert_no_machines();
        rig.disarm(&step);
    }

    rig.arm("identify", "stall");
    let mut caller = rig.cli(&["create"]).spawn().unwrap();
    let sandbox = stalled_sandbox(&rig, "identify");
    caller.kill().unwrap();
    caller.wait().unwrap();
    assert_eq!(sandbox.await_receipt()["reason"], "create_interrupted");
    rig.assert_no_machines();
    rig.assert_clean();
}

#[test]
fn a_create_that_fails_anywhere_leaves_nothing() {
    let rig = Rig::start(&[]);
    for step in waits_of_create(&rig).into_iter().chain(["commit.plan".into(), "commit.running".into()]) {
        rig.arm(&step, "fail");
        let failure = rig.api().post("/v1/sandboxes", json!({})).expect(500);
        assert_contains(failure["error"].as_str().unwrap(), "injected fault");
        rig.disarm(&step);
        assert!(rig.api().list("/v1/sandboxes").is_empty());
        rig.assert_no_machines();
    }
    assert_eq!(rig.api().list("/v1/receipts").last().unwrap()["reason"], "create_failed");
    assert_eq!(rig.create().sh("echo fine"), "fine");
    rig.assert_clean();
}
