//! What holds across hosts and control planes: keys, quotas, credits, names, idempotency keys and schedules.

use mayfly_qemu_tests::{Api, Cut, Fleet, Provider, Reply, Turn, assert_contains, in_parallel, until};
use serde_json::{Value, json};

use super::SHORT_LEASE;
use crate::support::json::column;

fn on_host(number: usize, mut request: Value) -> Value {
    request["host_labels"] = json!({"host": Fleet::name_of(number % 2)});
    request
}

fn statuses(replies: &[Reply]) -> Vec<u16> {
    let mut all = Vec::from_iter(replies.iter().map(|reply| reply.status));
    all.sort();
    all
}

fn destroy_all(api: &Api) {
    for sandbox in api.list("/v1/sandboxes") {
        api.sandbox(sandbox).destroy();
    }
}

#[test]
#[ignore = "it starts a fleet: run `./dev fleet-tests`"]
fn quotas_credits_names_and_idempotency_keys_hold_across_hosts_and_an_outage_of_postgresql() {
    let Some(mut fleet) = Fleet::start(2, &SHORT_LEASE, &["--price-cpu-hour", "900000000"]) else { return };
    let admin = fleet.api();
    let api = fleet.hub.new_org("team");
    let at_once =
        |request: Value| in_parallel(6, 6, |number| api.post("/v1/sandboxes", on_host(number, request.clone())));

    assert_eq!(statuses(&at_once(json!({"name": "web"}))), [201, 409, 409, 409, 409, 409]);
    destroy_all(&api);
    admin.post("/v1/credits", json!({"org": "team", "amount_micros": 250})).expect(201);
    assert_eq!(statuses(&at_once(json!({"max_cost_micros": 100}))), [201, 201, 402, 402, 402, 402]);
    assert_eq!(api.get("/v1/credits").expect(200), json!({"balance_micros": 50, "reserved_micros": 200}));
    destroy_all(&api);
    assert_eq!(api.get("/v1/credits").expect(200), json!({"balance_micros": 250, "reserved_micros": 0}));

    let once =
        |_| Reply::read(api.request("POST", "/v1/sandboxes").header("Idempotency-Key", "1").send().unwrap()).unwrap();
    let mut ids = Vec::from_iter(in_parallel(6, 6, once).iter().map(|reply| reply.expect(201)["id"].clone()));
    ids.dedup();
    assert_eq!(ids.len(), 1);
    admin.send("PUT", "/v1/orgs/team/quota", json!({"sandboxes": 3})).expect(200);
    assert_eq!(statuses(&at_once(json!({}))), [201, 201, 429, 429, 429, 429]);
    for number in 0..2 {
        fleet.host_mut(number).kill();
        fleet.host_mut(number).serve();
        until("it has told of its sandboxes", || {
            fleet.host(number).log().matches("in touch with the fleet").count() == 2
        });
    }
    api.post("/v1/sandboxes", json!({})).refused(429, "quota_exceeded", "is 3");

    let sandbox = api.sandbox(json!({"id": ids[0]}));
    let stream = sandbox.stream(json!({"cmd": "sleep 4; echo still here"}));
    fleet.centre.stop_postgres();
    admin.post("/v1/sandboxes", json!({})).refused(503, "not_ready", "PostgreSQL");
    assert!(format!("{:?}", Vec::from_iter(stream)).contains("still here"));
    fleet.centre.start_postgres();
    fleet.await_clean();

    let key = api.post("/v1/keys", json!({"role": "developer"})).expect(201);
    let developer = fleet.hub.api_with(key["key"].as_str().unwrap());
    assert_eq!(developer.list("/v1/sandboxes").len(), 0);
    developer.get(&sandbox.path("/receipt")).expect(404);
    admin.get(&sandbox.path("")).expect(404);
    api.send("PUT", &format!("/v1/shares/{}", sandbox.id), json!({"people": ["*"]})).expect(200);
    assert_eq!(developer.sandbox(sandbox.created.clone()).sh("echo shared"), "shared");
    developer.get("/v1/hosts").expect(403);

    // Only the control plane can tell that a snapshot on another host has the name.
    sandbox.post("/snapshots", json!({"name": "prod"})).expect(201);
    let other_host = usize::from(sandbox.created["host"] == Fleet::name_of(0));
    admin.send("PUT", "/v1/orgs/team/quota", json!({"sandboxes": 4})).expect(200);
    let own = developer.create(on_host(other_host, json!({})));
    let shadowing =
        developer.request("POST", &format!("/sandboxes/{}/snapshots", own.id)).header("X-API-Key", &developer.key);
    assert_eq!(shadowing.json(&json!({"name": "prod"})).send().unwrap().status(), 409);
    api.delete("/v1/snapshots/prod").expect(204);

    api.delete(&format!("/v1/keys/{}", key["id"].as_str().unwrap())).expect(200);
    for _ in 0..2 {
        developer.get(&sandbox.path("")).refused(401, "unauthorized", "revoked");
    }

    destroy_all(&api);
    let cost =
        |rows: Vec<Value>, of: fn(&Value) -> &Value| rows.iter().map(|row| of(row).as_u64().unwrap()).sum::<u64>();
    let billed = cost(api.list("/v1/usage"), |row| &row["cost_micros"]);
    assert!(billed > 0);
    assert_eq!(billed, cost(api.list("/v1/receipts"), |receipt| &receipt["usage"]["cost_micros"]));
    let actions = column(&api.get("/v1/events").expect(200), "action");
    let count = |action: &str| actions.iter().filter(|one| *one == action).count();
    assert_eq!([count("sandbox.created"), count("sandbox.destroyed")], [7, 7]);
}

#[test]
#[ignore = "it waits for leases: run `./dev fleet-tests`"]
fn the_budgets_of_a_lost_host_are_charged_whole_and_once() {
    const SANDBOX_BUDGET: u64 = 100_000;
    const RUN_BUDGET: u64 = 1_000_000;
    let host_flags = ["--price-cpu-hour", "3600000", "--meter-seconds", "1"];
    let Some(fleet) = Fleet::start(1, &SHORT_LEASE, &host_flags) else { return };
    let api = fleet.api();
    let provider = fleet.host(0).in_its_network(|| Provider::attach(&api, SANDBOX_BUDGET + RUN_BUDGET + 7));
    let billed = |subjects: &[&str], pointer: &str| {
        let mut rows = api.list("/v1/usage");
        rows.retain(|row| subjects.iter().any(|subject| row["group"] == *subject));
        rows.iter().map(|row| row.pointer(pointer).unwrap().as_u64().unwrap()).sum::<u64>()
    };

    let source = api.create(json!({"models": ["openai"], "max_cost_micros": SANDBOX_BUDGET}));
    let child = source.fork();
    let grandchild = child.fork();
    let body =
        json!({"model": "any", "stream": true, "max_tokens": 100, "messages": [{"role": "user", "content": "hello"}]});
    let ask = format!("curl -s -d '{body}' http://169.254.77.1:7879/models/openai/v1/chat/completions");
    for sandbox in [&source, &child, &grandchild] {
        assert_contains(&sandbox.sh(&ask), "data: [DONE]");
    }
    child.destroy();
    let family = [source.id.as_str(), &child.id, &grandchild.id];
    until("the calls are billed", || billed(&family, "/charges/model_micros") == 3 * Provider::COST);

    provider.script("wait", [Turn::Hang]);
    let path = api.start_run(json!({"prompt": "wait", "max_cost_micros": RUN_BUDGET}));
    until("the model is asked", || provider.asked("wait").len() == 1);
    let run = api.get(&path).expect(200);
    let run_and_sandbox = [run["id"].as_str().unwrap(), run["sandbox_id"].as_str().unwrap()];
    until("the run's sandbox is billed", || billed(&run_and_sandbox, "/cost_micros") > 0);

    let assert_charged_whole = || {
        assert_eq!(api.credits(), [7, 0]);
        assert_eq!(billed(&family, "/charges/model_micros"), SANDBOX_BUDGET);
        assert_eq!(billed(&run_and_sandbox, "/cost_micros"), RUN_BUDGET);
    };
    fleet.cut(0, Cut::Both);
    fleet.await_status(0, "unreachable");
    api.post("/v1/hosts/host-1/lost", Value::Null).expect(200);
    assert_charged_whole();

    fleet.mend(0);
    fleet.await_status(0, "ready");
    until("the run is listed again", || api.get(&path).status == 200);
    api.post(&format!("{path}/cancel"), Value::Null).expect(200);
    api.result_of(&path);
    fleet.await_clean();
    assert_charged_whole();
}

#[test]
#[ignore = "it waits for a schedule: run `./dev fleet-tests`"]
fn a_schedule_fires_once_and_follows_its_organization_to_another_host() {
    let Some(fleet) = Fleet::start(2, &SHORT_LEASE, &[]) else { return };
    let api = fleet.api();
    api.post("/v1/credits", json!({"amount_micros": 1_000_000})).expect(201);
    // Nothing listens there, so each run ends soon after its start.
    let model = json!({"name": "absent", "api": "openai", "base_url": "http://127.0.0.1:9/v1", "api_key": "secret"});
    api.post("/v1/models", model).expect(201);
    let run = json!({"model": "absent", "prompt": "hello", "max_cost_micros": 1000});
    api.post("/v1/workflows", json!({"name": "greet", "run": run})).expect(201);
    api.post("/v1/schedules", json!({"name": "often", "workflow": "greet", "cron": "* * * * *", "overlap": "allow"}))
        .expect(201);

    let runs_on = |number| fleet.straight_to(number, &api.key).list("/v1/runs").len();
    until("it has fired", || runs_on(0) + runs_on(1) == 1);
    let home = usize::from(runs_on(1) == 1);
    api.send("PUT", &format!("/v1/hosts/{}/drain", Fleet::name_of(home)), json!({"draining": true})).expect(200);
    until("it has fired at the new home", || runs_on(1 - home) == 1);
    api.delete("/v1/schedules/often").expect(204);

    assert_eq!(runs_on(home), 1);
    let runs = api.list("/v1/runs");
    assert_eq!(runs.len(), 2);
    assert_eq!(api.list(&format!("/v1/runs?after={}", runs[0]["id"].as_str().unwrap()))[0]["id"], runs[1]["id"]);
    for run in runs {
        api.post(&format!("/v1/runs/{}/cancel", run["id"].as_str().unwrap()), Value::Null).expect(200);
    }
    until("their budgets are settled", || api.get("/v1/credits").expect(200)["reserved_micros"] == 0);
}
