//! The supervisor dies at every step of an operation. The steps are found by watching it, so a new one joins by itself.

use mayfly_qemu_tests::{Api, Internet, Layer, Reply, Rig, assert_contains, until};
use serde_json::{Value, json};

use crate::support::faults::{arm_crash, assert_holds_only, steps_of};
use crate::support::hosts::stored;
use crate::support::json::column;

fn create_once(api: &Api, key: &str, request: &Value) -> Option<Reply> {
    api.request("POST", "/v1/sandboxes").header("Idempotency-Key", key).json(request).send().and_then(Reply::read).ok()
}

/// Crashes the supervisor at each step of a create in turn. `request` gives the create for each round.
fn crash_at_every_step_of_create(request: impl Fn(usize) -> Value, at_least: usize) {
    let mut rig = Rig::start(&[]);
    let bystander = rig.api().create(json!({"ttl_seconds": 86_400}));
    let mut first = None;
    let steps = steps_of(&rig, || first = Some(rig.api().create(request(0))));
    first.unwrap().destroy();
    assert!(steps.len() >= at_least, "{steps:?}");

    for (round, step) in (1..).zip(&steps) {
        arm_crash(&rig, &steps[..round]);
        assert!(create_once(&rig.api(), &round.to_string(), &request(round)).is_none(), "{step} was never reached");
        rig.revive();

        // Whether or not the first attempt took effect, the retry leaves exactly one.
        let retried =
            rig.api().sandbox(create_once(&rig.api(), &round.to_string(), &request(round)).unwrap().expect(201));
        assert_holds_only(&rig, &[&bystander, &retried]);
        assert_eq!(retried.sh("hostname"), retried.id, "after {step}");
        retried.destroy();
    }
    assert_eq!(bystander.sh("hostname"), bystander.id);
    bystander.destroy();
    rig.assert_no_machines();
}

#[test]
fn a_crash_at_any_step_of_create_loses_nothing_answered_and_leaves_nothing_else() {
    crash_at_every_step_of_create(|_| json!({"secret_env": {"TOKEN": "secret"}}), 11);
}

#[test]
#[ignore = "it bakes twice for each step: run `./dev crash-tests`"]
fn a_crash_at_any_step_of_a_bake_leaves_nothing() {
    crash_at_every_step_of_create(|round| json!({"disk_mb": 100 + round}), 25);
}

#[test]
#[ignore = "it builds for each step: run `./dev crash-tests`"]
fn a_crash_at_any_step_of_a_build_leaves_a_whole_template_or_nothing() {
    let Some(root) = Layer::busybox().map(Layer::bytes) else { return };
    let request = |api: &Api, round| {
        let dockerfile = format!("FROM scratch\nADD root /\nRUN echo {round} >/round");
        api.build_request(json!({"name": "app", "dockerfile": dockerfile, "memory_mb": 128}), &[("root", &root)])
    };
    let mut rig = Rig::start(&[]);
    let api = rig.api();
    let bystander = rig.api().create(json!({"ttl_seconds": 86_400}));
    let build = |round| {
        api.built(&Reply::read(request(&api, round).send().unwrap()).unwrap().expect(201)["id"]);
    };
    // The first loads the builder's root, and makes the layer cache.
    build(1000);
    api.delete("/v1/templates/app").expect(204);
    let mut steps = steps_of(&rig, || build(0));
    // Whether a collection falls within a build is chance.
    steps.retain(|step| !step.starts_with("swe") && !step.ends_with(".held"));
    assert!(steps.len() >= 50, "{steps:?}");
    api.delete("/v1/templates/app").expect(204);
    let before = stored(&rig);

    let mut is_saved = false;
    for (round, step) in (1..).zip(&steps) {
        arm_crash(&rig, &steps[..round]);
        let answer = request(&api, round).send().and_then(Reply::read).ok().map(|reply| reply.expect(201));
        rig.revive();
        eprintln!("after a crash at {step}, step {round} of {}", steps.len());

        let latest = api.list("/v1/templates/builds").remove(0);
        assert!(latest["ended_at"].is_string());
        assert!(answer.as_ref().is_none_or(|build| build["id"] == latest["id"]));
        is_saved |= step == "committed.built";
        if is_saved {
            let sandbox = api.create(json!({"template": "app"}));
            assert_eq!(latest["status"], "done");
            assert_eq!(sandbox.sh("cat /round"), round.to_string());
            sandbox.destroy();
            api.delete("/v1/templates/app").expect(204);
        } else if answer.is_some() {
            assert_contains(latest["error"].as_str().unwrap(), "the supervisor stopped");
        }
        api.get("/v1/templates/app").expect(404);
        assert_holds_only(&rig, &[&bystander]);
        until("the store is as it was", || stored(&rig) == before);
    }
    assert!(is_saved);
    assert_eq!(bystander.sh("hostname"), bystander.id);
}

#[test]
#[ignore = "it destroys a sandbox for each step: run `./dev crash-tests`"]
fn a_crash_at_any_step_of_destroy_is_finished_or_undone() {
    let mut rig = Rig::start(&[]);
    let internet = Internet::attach(&rig);
    let bystander = rig.api().create(json!({"ttl_seconds": 86_400}));
    let furnished = |rig: &Rig| {
        let sandbox = rig.create();
        sandbox
            .post("/resources", json!({"name": "db", "destroy": {"url": format!("http://web.test/{}", sandbox.id)}}))
            .expect(201);
        let key = sandbox.post("/keys", json!({})).expect(201)["key"].as_str().unwrap().to_owned();
        (sandbox, key)
    };
    let (first, _) = furnished(&rig);
    let steps = steps_of(&rig, || first.destroy());
    assert!(steps.len() >= 17, "{steps:?}");
    assert_eq!(steps.iter().collect::<std::collections::BTreeSet<_>>().len(), steps.len(), "{steps:?}");

    let mut has_begun = false;
    for step in &steps {
        let (sandbox, key) = furnished(&rig);
        rig.arm(step, "crash");
        assert!(rig.api().try_send("DELETE", &sandbox.path(""), &Value::Null).is_none(), "{step} was never reached");
        rig.revive();

        // Until its ending is in the ledger, the destroy has not happened, and the sandbox is whole.
        has_begun |= step == "committed.ending";
        if !has_begun {
            assert_eq!(sandbox.sh("echo whole"), "whole", "after {step}");
            sandbox.destroy();
        }
        let receipt = sandbox.await_receipt();
        assert_eq!(receipt["reason"], "requested", "after {step}");
        assert_eq!(column(&receipt["resources"], "kind").len(), 7, "after {step}");
        assert!(receipt["usage"]["cpu_ms"].as_u64() > Some(0), "after {step}");
        assert!(internet.requests().iter().any(|request| request.line.ends_with(&sandbox.id)), "after {step}");
        assert_eq!(rig.api_with(&key).get("/v1/me").status, 401, "after {step}");
        assert_holds_only(&rig, &[&bystander]);
    }
    assert!(has_begun);
    assert_eq!(bystander.sh("hostname"), bystander.id);
}
