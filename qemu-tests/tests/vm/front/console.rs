//! The web console, in headless Chromium.

use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use mayfly_qemu_tests::{Provider, Rig, Sandbox, Server, Turn, succeeded};
use serde_json::{Value, json};

use crate::support::guests::serving;
use crate::support::peers::{LOOPBACK, script};

/// Markup to put wherever a user, a guest or a model chooses the text. It has no slash, so it can name a file.
const MARKUP: &str = "<img src=x onerror=alert(1)><b>&amp;";

fn priced_rig() -> Rig {
    let prices = ["--price-cpu-hour", "900000", "--price-storage-gib-month", "50000000"];
    let rounds = ["--meter-seconds", "1", "--reconcile-seconds", "2"];
    Rig::start(&[&LOOPBACK[..], &prices, &rounds, &["--preview-suffix", "mayfly.test"]].concat())
}

/// Runs a script of `python/console`, which is given these facts beside the usual ones.
fn browse(rig: &Rig, browser: &mut Command, mut given: Value) {
    given["url"] = mayfly_qemu_tests::URL.into();
    given["key"] = rig.api().key.into();
    given["markup"] = MARKUP.into();
    given["screenshots"] = std::env::var("MAYFLY_SCREENSHOTS").ok().into();
    browser.env("PATH", std::env::var_os("PATH").unwrap()).env("PYTHONDONTWRITEBYTECODE", "1");
    succeeded(browser.env("GIVEN", given.to_string()));
}

/// Does some work while other sandboxes are created and destroyed, one after another.
fn while_sandboxes_come_and_go(rig: &Rig, work: impl FnOnce()) {
    let api = rig.api();
    let (working, has_ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let churn = scope.spawn(move || {
            let mut count = 0;
            while has_ended.recv_timeout(Duration::from_millis(500)) == Err(RecvTimeoutError::Timeout) {
                let reply = api.post("/v1/sandboxes", json!({"owner": "churn"}));
                if reply.status == 503 {
                    reply.refused(503, "host_draining", "draining");
                    continue;
                }
                api.sandbox(reply.expect(201)).destroy();
                count += 1;
            }
            count
        });
        // This is dropped by a panic too, which ends the other thread.
        let working = working;
        work();
        drop(working);
        assert!(churn.join().unwrap() > 3);
    });
}

/// Gives a sandbox whose outside resource cannot be destroyed, as long as the server is kept.
fn with_stuck_resource(rig: &Rig) -> (Sandbox, Server) {
    let sandbox = rig.create();
    let refuser = Server::start(|_, wire| wire.answer("500 No", b""));
    sandbox.post("/resources", json!({"name": MARKUP, "destroy": {"url": refuser.url}})).expect(201);
    (sandbox, refuser)
}

#[test]
fn the_console_takes_a_sandbox_from_create_to_receipt_and_shows_markup_as_text() {
    let rig = priced_rig();
    let Some(mut browser) = script(&rig, "console/tour") else { return };
    let api = rig.api();
    let provider = Provider::attach(&rig.api(), 1_000_000);

    let command = format!("echo '{MARKUP}' | tee '/output/{MARKUP}'");
    provider.script("report", [Turn::call("shell", json!({"command": command})), Turn::say(MARKUP)]);
    provider.script("secret", [Turn::say("for one reader")]);
    let task =
        json!({"prompt": format!("report {MARKUP}"), "model": "openai", "max_cost_micros": 100_000, "shell": true});
    api.post("/v1/workflows", json!({"name": "report", "run": task})).expect(201);
    let secret = api.start_run(json!({"prompt": "secret", "model": "anthropic", "zero_data_retention": true}));

    let hibernated = serving(&rig);
    hibernated.sh(&format!("echo '{MARKUP}' >/dev/console"));
    hibernated.hibernate();
    api.post("/v1/volumes", json!({"name": "cache", "size_mb": 16, "owner": MARKUP})).expect(201);

    let (stuck, _refuser) = with_stuck_resource(&rig);
    stuck.delete("").expect(502);

    let given = json!({"hibernated": hibernated.id, "stuck": stuck.id, "secret_run": secret.rsplit('/').next()});
    browse(&rig, &mut browser, given);
    assert_eq!(api.get("/v1/sandboxes").expect(200), json!([]));
    rig.assert_clean();
}

#[test]
#[ignore = "it waits for many of the pages' polls: run `./dev slow-tests`"]
fn the_console_tells_the_truth_and_acts_once_while_sandboxes_come_and_go() {
    let rig = priced_rig();
    let Some(mut browser) = script(&rig, "console/truth") else { return };
    let api = rig.api();
    let provider = Provider::attach(&api, 1_000_000);

    let write_secret = Turn::call("shell", json!({"command": "echo hush >/output/secret.txt"}));
    provider.script("secret", [write_secret, Turn::say("for one reader")]);
    let secret =
        api.start_run(json!({"prompt": "secret", "model": "anthropic", "shell": true, "zero_data_retention": true}));
    let task = json!({"prompt": "report", "model": "openai", "max_cost_micros": 100_000, "metadata": {"team": "shop"}});
    api.post("/v1/workflows", json!({"name": "report", "run": task})).expect(201);

    let leaver = api.post("/v1/keys", json!({"name": "leaver"})).expect(201);
    let schedule = json!({"name": "orphan", "workflow": "report", "cron": "0 0 29 2 *"});
    rig.api_with(leaver["key"].as_str().unwrap()).post("/v1/schedules", schedule).expect(201);
    api.delete(&format!("/v1/keys/{}", leaver["id"].as_str().unwrap())).expect(200);

    api.post("/v1/volumes", json!({"name": "cache", "size_mb": 16, "owner": "=ann"})).expect(201);
    let hibernated = rig.create();
    api.send("PATCH", &hibernated.path("/lifecycle"), json!({"keep_hibernated_seconds": 3 * 86_400})).expect(200);
    hibernated.hibernate();
    let (stuck, _refuser) = with_stuck_resource(&rig);

    let given = json!({
        "live": serving(&rig).id, "doomed": rig.create().id, "hibernated": hibernated.id, "stuck": stuck.id,
        "secret_run": secret.rsplit('/').next(), "failpoints": rig.failpoints(),
    });
    while_sandboxes_come_and_go(&rig, || browse(&rig, &mut browser, given));
    rig.assert_clean();
}

#[test]
#[ignore = "it builds a template, and visits every page as three people: run `./dev slow-tests`"]
fn the_console_builds_templates_starts_runs_and_serves_a_team() {
    let rig = priced_rig();
    let Some(mut browser) = script(&rig, "console/team") else { return };
    let provider = Provider::attach(&rig.api(), 1_000_000);
    provider.script("read", [Turn::call("shell", json!({"command": "cat /input/note.txt"})), Turn::say("I have")]);

    let theirs = rig.api().create(json!({"ttl_seconds": 3600}));
    while_sandboxes_come_and_go(&rig, || browse(&rig, &mut browser, json!({"theirs": theirs.id})));
    rig.assert_clean();
}

#[test]
#[ignore = "it starts three databases: run `./dev postgres-tests`"]
fn the_console_creates_branches_restores_and_deletes_a_database() {
    let rig = priced_rig();
    let Some(mut browser) = script(&rig, "console/databases") else { return };
    browse(&rig, &mut browser, json!({}));
    rig.assert_clean();
}
