//! The web console, in headless Chromium.

use mayfly_qemu_tests::{Provider, Rig, Server, Turn, succeeded};
use serde_json::json;

use crate::support::guests::serving;
use crate::support::peers::{LOOPBACK, script};

/// Markup to put wherever a user, a guest or a model chooses the text. It has no slash, so it can name a file.
const MARKUP: &str = "<img src=x onerror=alert(1)><b>&amp;";

#[test]
fn the_console_takes_a_sandbox_from_create_to_receipt_and_shows_markup_as_text() {
    let prices = ["--price-cpu-hour", "900000", "--price-storage-gib-month", "5000000", "--meter-seconds", "1"];
    let rig = Rig::start(&[&LOOPBACK[..], &prices, &["--preview-suffix", "mayfly.test"]].concat());
    let Some(mut browser) = script(&rig, "console_browser") else { return };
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

    let stuck = rig.create();
    let refuser = Server::start(|_, wire| wire.answer("500 No", b""));
    stuck.post("/resources", json!({"name": MARKUP, "destroy": {"url": refuser.url}})).expect(201);
    stuck.delete("").expect(502);

    let given = json!({
        "url": mayfly_qemu_tests::URL, "key": api.key, "markup": MARKUP, "hibernated": hibernated.id, "stuck": stuck.id,
        "secret_run": secret.rsplit('/').next(), "screenshots": std::env::var("MAYFLY_SCREENSHOTS").ok(),
    });
    succeeded(browser.env("PATH", std::env::var_os("PATH").unwrap()).env("GIVEN", given.to_string()));
    assert_eq!(api.get("/v1/sandboxes").expect(200), json!([]));
    rig.assert_clean();
}
