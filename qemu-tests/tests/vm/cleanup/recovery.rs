//! Restarts, reboots, and guests or VMMs that die.

use jiff::Timestamp;
use mayfly_qemu_tests::{Internet, Rig, assert_contains, guest_endings, until};
use serde_json::json;

use crate::support::guests::reaches;
use crate::support::json::{column, time};

#[test]
fn a_new_supervisor_adopts_processes_policy_console_and_timers() {
    let mut rig = Rig::start(&[]);
    Internet::attach(&rig);
    let sandbox =
        rig.api().create(json!({"env": {"A": "kept"}, "network": {"egress": "allow", "allow": ["web.test"]}}));
    let counter = sandbox.spawn(json!({"cmd": "for n in $(seq 1 100000); do echo $n; sleep 0.2; done"}));
    sandbox.sh("echo before > /dev/console");
    assert_contains(&sandbox.get("/logs").text, "before");
    assert!(reaches(&sandbox, "web.test"));
    let (seen, offset) = sandbox.follow(&format!("{counter}/output")).until_output("2\n");
    // A transfer is in full flow, so that the channel is cut in the middle of a frame.
    sandbox.stream(json!({"argv": ["yes"], "timeout_seconds": 10})).until_output("y\n");
    let [idle, doomed] =
        [json!({"ttl_seconds": 15}), json!({"max_lifetime_seconds": 15})].map(|request| rig.api().create(request));

    rig.kill();
    rig.serve();
    let (more, _) = sandbox.follow(&format!("{counter}/output?offset={offset}")).until_output("\n30\n");
    assert!((seen + &more).lines().zip(1..).all(|(line, number)| line == number.to_string()));
    assert_eq!(sandbox.sh("echo after > /dev/console; echo $A"), "kept");
    assert_eq!(sandbox.get("/logs").text, "before\nafter\n");
    assert!(reaches(&sandbox, Internet::WEB));
    assert!(reaches(&sandbox, "web.test"));
    assert!(!reaches(&sandbox, Internet::OTHER));
    for (expiring, reason) in [(idle, "idle"), (doomed, "max_lifetime")] {
        let receipt = expiring.await_receipt();
        assert_eq!(receipt["reason"], reason);
        assert!(time(&receipt["ended_at"]).duration_since(time(&receipt["created_at"])).as_secs() >= 15);
    }

    // This restart is planned, as for an upgrade. A deadline that passes meanwhile is not forgiven.
    let overdue = rig.api().create(json!({"max_lifetime_seconds": 8}));
    rig.stop();
    until("its deadline has passed", || Timestamp::now() > time(&overdue.created["expires_at"]));
    rig.serve();
    assert_eq!(overdue.await_receipt()["reason"], "max_lifetime");
    assert!(sandbox.get(&counter).expect(200)["exit"].is_null());
    rig.assert_clean();
    assert_eq!(column(&sandbox.destroy()["resources"], "outcome"), ["released"; 5]);
    assert_eq!(rig.create().sh("curl -sS http://other.test/"), "hello");
}

#[test]
fn after_a_reboot_what_died_is_closed_with_receipts() {
    let mut rig = Rig::start(&["--meter-seconds", "1", "--slot-range", "10.9.0.0/29"]);
    let internet = Internet::attach(&rig);
    let sandbox = rig.create();
    let other = rig.create();
    sandbox.post("/resources", json!({"name": "record", "destroy": {"url": "http://web.test/record"}})).expect(201);
    until("both have been metered", || rig.api().list("/v1/usage").len() == 2);

    rig.reboot();
    rig.serve();
    for receipt in [sandbox.await_receipt(), other.await_receipt()] {
        assert_eq!(receipt["reason"], "host_rebooted");
        assert_eq!(column(&receipt["resources"], "outcome")[..2], ["already_absent"; 2]);
        assert!(receipt["usage"]["cpu_ms"].as_u64() > Some(0), "{receipt}");
    }
    assert_eq!(internet.requests()[0].line, "DELETE /record");
    rig.assert_no_machines();
    rig.assert_clean();
    // Both of the range's slots can be used again.
    assert!([rig.create(), rig.create()].iter().all(|sandbox| reaches(sandbox, "web.test")));
}

#[test]
fn a_guest_or_vmm_that_stops_is_disposed_of_with_that_reason() {
    let mut rig = Rig::start(&[]);
    for (script, reason) in guest_endings() {
        let sandbox = rig.create();
        sandbox.post("/exec", json!({"cmd": format!("{script}; sleep 300")})).refused(
            410,
            "sandbox_ended",
            "destroyed because",
        );
        let receipt = sandbox.await_receipt();
        assert_eq!(receipt["reason"], reason);
        assert_eq!(
            receipt["console_tail"].as_str().unwrap().contains("Kernel panic"),
            reason == "guest_panicked",
            "{receipt}"
        );
    }

    let sandbox = rig.create();
    let mut output = sandbox.stream(json!({"cmd": "echo up; sleep 300"}));
    output.until_output("up");
    rig.signal(&rig.vmms()[0], "KILL");
    assert_contains(output.finish().1.1["error"].as_str().unwrap(), "its VMM died");
    assert_eq!(sandbox.await_receipt()["reason"], "vmm_died");

    // A VMM dies and a guest halts while no supervisor is watching.
    let killed = rig.create();
    let halted = rig.create();
    halted.spawn(json!({"cmd": format!("sleep 1; {}", guest_endings()[0].0)}));
    rig.kill();
    rig.signal(&rig.vmms()[0], "KILL");
    until("the VMM has gone", || rig.vmms().len() < 2);
    rig.serve();
    assert_eq!(
        json!([killed.await_receipt()["reason"], halted.await_receipt()["reason"]]),
        json!(["vmm_died", "guest_powered_off"])
    );
    assert!(killed.await_receipt()["usage"]["cpu_ms"].as_u64() > Some(0));
    rig.assert_no_machines();
    rig.assert_clean();
}
