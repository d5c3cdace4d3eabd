//! No run passes its budget, whatever its model, its provider or its supervisor does.

use mayfly_qemu_tests::{Api, Provider, Reply, Rig, Server, Turn, in_parallel, until};
use serde_json::{Value, json};

use crate::support::faults::{arm_crash, assert_holds_only, steps_of};
use crate::support::peers::LOOPBACK;

fn cost(run: &Value) -> i64 {
    run["cost_micros"].as_i64().unwrap()
}

/// Every run has ended within its budget, and the credits have lost exactly what they cost.
#[track_caller]
fn assert_settled(api: &Api, granted: i64) {
    let runs = api.list("/v1/runs");
    assert!(
        runs.iter().all(|run| run["ended_at"].is_string() && Some(cost(run)) <= run["max_cost_micros"].as_i64()),
        "{runs:?}"
    );
    assert_eq!(api.credits(), [granted - runs.iter().map(cost).sum::<i64>(), 0]);
}

#[test]
fn of_fifty_calls_at_once_with_a_budget_for_three_the_provider_receives_three() {
    let rig = Rig::start(&[&LOOPBACK[..], &["--price-connection-call", "30000"]].concat());
    let api = rig.api();
    let provider = Provider::attach(&rig.api(), 350_000);
    provider.register(&api, "brief", "openai", json!({"max_output_tokens": 4096}));
    provider.script("wait", [Turn::Hang]);
    let request = json!({"prompt": "wait", "model": "brief", "max_cost_micros": 100_000});
    let replies = in_parallel(50, 50, |_| api.post("/v1/runs", request.clone()));
    assert_eq!([201, 402].map(|status| replies.iter().filter(|reply| reply.status == status).count()), [3, 47]);
    until("they are all with the provider", || provider.asked("wait").len() == 3);
    assert_eq!(api.credits(), [50_000, 300_000]);
    for run in api.list("/v1/runs") {
        api.post(&format!("/v1/runs/{}/cancel", run["id"].as_str().unwrap()), Value::Null).expect(200);
    }

    let upstream = Server::start(|_, wire| wire.answer("200 OK", b""));
    api.post("/v1/connections", json!({"name": "api", "type": "http", "url": upstream.url})).expect(201);
    provider.script(
        "many",
        [Turn::Call(vec![("http_request", json!({"connection": "api", "path": "/"})); 50]), Turn::say("ok")],
    );
    let many = api.start_run(json!({"prompt": "many", "connections": ["api"], "max_cost_micros": 119_000}));
    assert_eq!(api.events_of(&many, "tool_refused").len(), 47);
    assert_eq!(upstream.received().len(), 3);

    provider.script("loop", [Turn::call("absent", json!({}))]);
    let run = api.result_of(&api.start_run(json!({"prompt": "loop", "max_cost_micros": 3000, "max_steps": 1000})));
    let limits: Vec<_> =
        provider.asked("loop").iter().map(|body| body["max_completion_tokens"].as_i64().unwrap()).collect();
    assert_eq!(run["error_code"], "budget_exceeded");
    assert_eq!(cost(&run), limits.len() as i64 * 200);
    assert!(limits.len() > 5, "{limits:?}");
    assert!((0..).zip(&limits).all(|(before, limit)| before * 200 + 100 + limit * 5 <= 3000), "{limits:?}");
    assert_eq!(provider.asked("wait").len(), 3);
    assert_settled(&api, 350_000);
}

#[test]
fn a_cut_stream_or_a_crash_is_never_free_and_leaves_no_hold_and_compute_counts() {
    let mut rig = Rig::start(&["--price-memory-gib-hour", "720000"]);
    let api = rig.api();
    let provider = Provider::attach(&rig.api(), 1_000_000);
    provider.script("cut", [Turn::Break, Turn::say("ok")]);
    provider.script("wait", [Turn::Hang]);
    provider.script("sleep", [Turn::call("shell", json!({"command": "sleep 999", "timeout_seconds": 999}))]);
    let free = json!({"name": "free", "api": "openai", "base_url": format!("{}/v1", provider.server.url), "api_key": Provider::KEY});
    api.post("/v1/models", free).expect(201);
    let sleeping_run =
        api.start_run(json!({"prompt": "sleep", "model": "free", "shell": true, "max_cost_micros": 1200}));
    let run = api.result_of(&api.start_run(json!({"prompt": "cut", "model": "anthropic"})));
    // The first call could have been for 16,384 tokens at 5 micros each.
    assert_eq!(run["output"], "ok", "{run}");
    assert!((82_120..92_000).contains(&run["cost"]["model_micros"].as_i64().unwrap()), "{run}");

    let run = api.result_of(&sleeping_run);
    let receipt = api.get(&format!("/v1/sandboxes/{}/receipt", run["sandbox_id"].as_str().unwrap())).expect(200);
    assert_eq!(run["error_code"], "budget_exceeded");
    assert_eq!(cost(&run), receipt["usage"]["cost_micros"].as_i64().unwrap().min(1200));

    let request = json!({"prompt": "wait", "model": "openai", "max_cost_micros": 100_000});
    let send = |body: &Value| {
        api.request("POST", "/v1/runs").header("Idempotency-Key", "one").json(body).send().and_then(Reply::read)
    };
    rig.arm("commit.run", "crash");
    assert!(send(&request).ok().is_none_or(|reply| reply.text.contains("no_answer")));
    rig.revive();
    let first = send(&request).unwrap().expect(201);
    until("its call is with the provider", || provider.asked("wait").len() == 1);
    let path = format!("/v1/runs/{}", first["id"].as_str().unwrap());
    let held = api.get(&path).expect(200)["cost"]["model_micros"].clone();
    rig.kill();
    rig.serve();
    let run = api.get(&path).expect(200);
    assert_eq!(run["error_code"], "supervisor_stopped", "{run}");
    assert!(run["destroyed_at"].is_string(), "{run}");
    assert_eq!(run["cost"]["model_micros"], held, "{run}");
    assert!(held.as_i64() > Some(81_920), "{run}");
    assert_eq!(send(&request).unwrap().expect(201), first);
    send(&json!({"prompt": "other"})).unwrap().refused(422, "idempotency_mismatch", "Idempotency-Key");
    assert_eq!(api.list("/v1/runs").len(), 3);
    assert_settled(&api, 1_000_000);
    rig.assert_no_machines();
}

#[test]
#[ignore = "it starts a run for each step: run `./dev crash-tests`"]
fn a_crash_at_any_step_of_a_run_leaves_it_settled_and_called_back() {
    let mut rig = Rig::start(&LOOPBACK);
    let api = rig.api();
    let provider = Provider::attach(&rig.api(), 100_000_000);
    let receiver = Server::start(|_, wire| wire.answer("200 OK", b""));
    let send = |round: usize| {
        provider.script(
            &format!("r{round}"),
            [Turn::call("write_file", json!({"path": "/output/a", "content": "a"})), Turn::say("ok")],
        );
        let callback = json!({"url": receiver.url, "secret": "a-long-secret"});
        let request =
            json!({"prompt": format!("r{round}"), "model": "openai", "max_cost_micros": 100_000, "callback": callback});
        let reply = api
            .request("POST", "/v1/runs")
            .header("Idempotency-Key", round)
            .json(&request)
            .send()
            .and_then(Reply::read);
        reply.ok().map(|reply| format!("/v1/runs/{}", reply.expect(201)["id"].as_str().unwrap()))
    };
    let called_back = |path: &str| {
        until("it has called back", || {
            api.list(&format!("{path}/deliveries")).iter().any(|one| one["delivered"] == true)
        })
    };
    let steps = steps_of(&rig, || called_back(&send(0).unwrap()));
    assert!(steps.len() >= 45, "{steps:?}");

    for (round, step) in (1..).zip(&steps) {
        arm_crash(&rig, &steps[..round]);
        let answered = send(round);
        rig.revive();
        eprintln!("after a crash at {step}");
        let path = send(round).unwrap();
        let run = api.result_of(&path);
        let calls = provider.asked(&format!("r{round}")).len() as i64;
        assert!(answered.is_none_or(|first| first == path), "{run}");
        assert!(cost(&run) >= calls * Provider::COST as i64, "{run}");
        assert!(run["output"] == "ok" || run["error_code"] == "supervisor_stopped", "{run}");
        called_back(&path);
        assert_eq!(api.list("/v1/runs").len(), round + 1);
        assert_eq!(api.list("/v1/files").len(), api.list("/v1/runs?status=succeeded").len());
        assert_settled(&api, 100_000_000);
        assert_holds_only(&rig, &[]);
    }
}

#[test]
#[ignore = "it runs for minutes: run `./dev crash-tests`"]
fn concurrent_runs_with_cut_streams_and_crashes_at_random_keep_the_books() {
    let mut rig = Rig::start(&["--price-cpu-hour", "3600000"]);
    let api = rig.api();
    let provider = Provider::attach(&rig.api(), 400_000);
    let mut state: u64 = std::env::var("PROPTEST_RNG_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut below = |bound: u64| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) % bound
    };
    let busy = Turn::Fail("503 Busy\r\nRetry-After: 0", String::new());
    let turns =
        [Turn::Break, busy, Turn::call("read_file", json!({"path": "/"})), Turn::call("absent", json!({})), Turn::Hang];
    for round in 0..20 {
        api.post("/v1/credits", json!({"amount_micros": 60_000})).expect(201);
        for number in 0..6 {
            let name = format!("r{round}n{number}");
            let script = (0..below(6)).map(|_| turns[below(5) as usize].clone()).collect::<Vec<_>>();
            provider.script(&name, script.into_iter().chain([Turn::say("ok")]));
            let model = ["openai", "anthropic"][number % 2];
            let request = json!({"prompt": name, "model": model, "max_cost_micros": below(60_000), "timeout_seconds": 8, "zero_data_retention": number == 1});
            assert!([201, 402].contains(&api.post("/v1/runs", request).status));
        }
        let enough = provider.server.received().len() + below(20) as usize;
        until("it is time", || {
            provider.server.received().len() >= enough || api.get("/v1/credits").expect(200)["reserved_micros"] == 0
        });
        rig.kill();
        rig.serve();
        assert_settled(&api, 400_000 + (round + 1) * 60_000);
        assert_holds_only(&rig, &[]);
    }
    assert!(provider.server.received().len() > 50);
}
