//! The template `code-interpreter`, and its contexts.

use std::collections::BTreeSet;

use mayfly_qemu_tests::{Reply, Rig, Sandbox, URL, assert_contains, program, succeeded, until};
use serde_json::{Value, json};

use crate::support::json::column;
use crate::support::peers::point_at;

const RUN: &str = "/repl/sessions/default/run";
const DRAW: &str = "import numpy, random\nf'{random.random()} {numpy.random.rand()}'";

#[track_caller]
fn value(sandbox: &Sandbox, code: &str) -> String {
    let execution = sandbox.post(RUN, json!({"code": code})).expect(200);
    assert_eq!(execution["exit_code"], 0, "{execution}");
    execution["results"][0]["text/plain"].as_str().unwrap().into()
}

fn word(sandbox: &Sandbox) -> String {
    value(sandbox, "import os\nos.getenv('WORD', 'none')")
}

fn use_both_clients(rig: &Rig) {
    let Some(mut python) = rig.python() else { return };
    point_at(rig, &mut python).envs([("PANDASTACK_API", URL), ("PANDASTACK_API_KEY", &rig.api().key)]);
    succeeded(python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/python/interpreter_clients.py")));
    assert!(column(&rig.api().get("/v1/events").expect(200), "action").iter().any(|action| action == "code.sent"));
}

#[test]
fn the_interpreter_is_warm_in_each_clone_and_serves_both_vendors_clients() {
    let rig = Rig::start(&[]);
    let api = rig.api();
    let first = api.create(json!({"template": "code-interpreter-v1", "env": {"WORD": "own"}}));
    let second = api.create(json!({"template": "code-interpreter"}));
    assert_eq!(first.created["memory_mb"], 1024);
    assert_eq!([&first.created["template"], &second.created["boot_mode"]], ["code-interpreter", "snapshot"]);
    let warm = "import sys\nkept = 7\n{'numpy', 'pandas', 'matplotlib.pyplot'} <= set(sys.modules)";
    assert_eq!(value(&second, warm), "True");
    assert_eq!(second.get("/diff").expect(200)["files"], json!([]));

    let fork = api.sandbox(second.post("/fork", json!({"env": {"WORD": "forked"}})).expect(201));
    assert_eq!([word(&first), word(&second), word(&fork), value(&fork, "kept")], ["own", "none", "forked", "7"]);
    let drawn = [&first, &second, &fork].map(|sandbox| value(sandbox, DRAW)).join(" ");
    assert_eq!(drawn.split(' ').collect::<BTreeSet<_>>().len(), 6, "{drawn}");
    fork.destroy();

    use_both_clients(&rig);

    second.post("/repl/sessions", json!({"language": "r"})).refused(400, "invalid_request", "'r' is not supported");
    second.post(RUN, json!({"code": "1", "timeout_ms": 0})).refused(400, "invalid_request", "`timeout_ms`");
    second.delete("/repl/sessions/a%20b").refused(404, "not_found", "no context");
    let create = || api.request("POST", &second.path("/repl/sessions")).header("Idempotency-Key", "once").send();
    let once = Reply::read(create().unwrap()).unwrap().expect(201);
    let again = Reply::read(create().unwrap()).unwrap().expect(201);
    assert_eq!(once, again);
    assert_eq!(api.list(&second.path("/repl/sessions")).len(), 3);
    rig.create().post(RUN, json!({"code": "1"})).refused(400, "unsupported", "\"code-interpreter\"");

    // An organization's own template takes the name, and leaves the alias.
    api.build(json!({"name": "code-interpreter", "image_ref": "mayfly/base"}), &[]);
    let mut listed = api.list("/v1/templates");
    listed.retain(|template| template["name"] == "code-interpreter");
    assert_eq!(listed.len(), 1);
    assert_eq!(listed[0]["is_global"], false);
    assert!(!api.create(json!({"template": "code-interpreter"})).succeeds("command -v mayfly-interpreter"));
    assert_eq!(api.get("/v1/templates/code-interpreter-v1").expect(200)["is_global"], true);
    rig.assert_clean();
}

#[test]
fn a_guest_directory_without_the_interpreter_serves_the_other_templates() {
    let mut rig = Rig::seeded(&[]);
    rig.flags = vec!["--guest-dir".into(), rig.guest_dir_with(&program("guest").join("base.erofs"))];
    rig.serve();
    let refusal = rig.api().post("/v1/sandboxes", json!({"template": "code-interpreter"}));
    refusal.refused(400, "unsupported", "code-interpreter.erofs\" is missing: run `mayflyd build-guest`");
    assert_eq!(column(&rig.api().get("/v1/templates").expect(200), "name"), ["base"]);
    assert_eq!(rig.create().sh("echo served"), "served");
}

#[test]
#[ignore = "it starts the interpreter three times: run `./dev build-tests`"]
fn an_interpreter_that_is_built_on_comes_back_from_a_cold_boot_and_from_its_own_death() {
    let rig = Rig::start(&[]);
    let api = rig.api();
    api.build(json!({"name": "own", "image_ref": "mayfly/code-interpreter"}), &[]);
    let sandbox = api.create(json!({"template": "own", "env": {"WORD": "own"}}));
    assert_eq!([word(&sandbox), value(&sandbox, "kept = 7\nkept")], ["own", "7"]);

    let slow =
        sandbox.post(RUN, json!({"code": "import time\nprint('begun')\ntime.sleep(3000)", "timeout_ms": 27_000}));
    let slow = slow.expect(200);
    assert_eq!(json!([slow["stdout"], slow["code"], slow["exit_code"]]), json!(["begun\n", "timeout", 124]));
    let stubborn = "import signal\nsignal.signal(2, signal.SIG_IGN)\ntime.sleep(3000)";
    sandbox.post(RUN, json!({"code": stubborn, "timeout_ms": 5000})).refused(504, "timeout", "`timeout_ms`");
    let after = sandbox.post(RUN, json!({"code": "kept"})).expect(200);
    assert_contains(after["stderr"].as_str().unwrap(), "went on after an interrupt");
    assert_contains(after["error"].as_str().unwrap(), "NameError");
    let hog = "held = []\nwhile True: held.append(b'x' * (16 << 20))";
    assert_contains(
        sandbox.post(RUN, json!({"code": hog})).expect(200)["error"].as_str().unwrap(),
        "ran out of memory",
    );

    sandbox.sh("pkill --full --exact 'python3 -P -m mayfly_interpreter'");
    until("it serves again", || sandbox.get("/repl/sessions").status == 200);
    assert_eq!(word(&sandbox), "own");
    sandbox.hibernate();
    sandbox.post("/wake", json!({"cold": true})).expect(200);
    assert_eq!(word(&sandbox), "own");
}

#[test]
#[ignore = "it imports every library under emulation: run `./dev build-tests`"]
fn the_libraries_that_a_model_reaches_for_work_in_the_default_size() {
    let rig = Rig::start(&[]);
    let sandbox = rig.api().create(json!({"template": "code-interpreter", "ttl_seconds": 3600}));
    for cell in include_str!("../../../python/interpreter_libraries.py").split("\n# %%") {
        let execution = sandbox.post(RUN, json!({"code": format!("#{cell}")})).expect(200);
        assert_eq!(execution["exit_code"], 0, "{cell}: {}", execution["error"]);
    }
    assert_eq!(sandbox.destroy()["guest"]["oom_kills"], 0);
}

#[test]
#[ignore = "it starts Node.js three times under emulation: run `./dev build-tests`"]
fn javascript_and_typescript_keep_their_variables_through_errors_and_interrupts() {
    let rig = Rig::start(&[]);
    let sandbox = rig.api().create(json!({"template": "code-interpreter", "env": {"WORD": "own"}}));
    let run = |context: &str, request| sandbox.post(&format!("/repl/sessions/{context}/run"), request);
    let js = |code: &str| run("javascript", json!({"code": code})).expect(200);
    let text = |execution: Value| {
        assert_eq!(execution["exit_code"], 0, "{execution}");
        execution["results"][0]["text/plain"].as_str().unwrap().to_owned()
    };

    assert_eq!(js("const kept = 6; console.log('é', kept)")["stdout"], "é 6\n");
    assert_eq!(text(js("const kept = await Promise.resolve(7); kept")), "7");
    assert_eq!(text(js("import path, { join as j } from 'node:path'\nj(path.sep, process.env.WORD)")), "/own");
    assert_eq!(text(js("typeof (await import('fs')).statSync + typeof require('os').cpus")), "functionfunction");
    assert_eq!(text(js("export async function main() { return 2n ** 64n }\nmain()")), "18446744073709551616n");
    assert_eq!(js("[{ a: kept }]")["results"][0]["application/json"], r#"[{"a": 7}]"#);
    assert_contains(js("null.field")["error"].as_str().unwrap(), "TypeError: Cannot read properties of null");
    assert_contains(js("let let")["error"].as_str().unwrap(), "SyntaxError");
    assert_contains(
        js("Promise.reject(new Error('lost')); await new Promise(setImmediate)")["stderr"].as_str().unwrap(),
        "lost",
    );
    for endless in ["for (;;);", "await new Promise(() => {})"] {
        run("javascript", json!({"code": endless, "timeout_ms": 2000})).refused(504, "timeout", "`timeout_ms`");
        assert_eq!(text(js("kept")), "7");
    }
    assert_contains(js("process.exit(3)")["error"].as_str().unwrap(), "exited with 3");
    assert_eq!(text(js("typeof kept")), "undefined");

    let context = sandbox.post("/repl/sessions", json!({"language": "ts", "cwd": "/tmp"})).expect(201);
    let ts = |code: &str| run(context["id"].as_str().unwrap(), json!({"code": code})).expect(200);
    ts("import { cwd } from 'process'\ninterface Point { x: number }\nenum Side { Left, Right }");
    assert_eq!(text(ts("const point: Point = { x: Side.Right }; cwd() + point.x")), "/tmp1");
    assert_contains(ts("const broken: = 1")["error"].as_str().unwrap(), "Unexpected");
}
