//! An organization's templates: warm starts, versions, expiry, and who sees them.

use std::thread;
use std::time::Duration;

use mayfly_qemu_tests::{Rig, assert_contains, until};
use serde_json::{Value, json};

use crate::support::cli::mayfly;
use crate::support::json::column;

/// The definition of a template whose server logs each line that it is sent, under an id that it chose at its start.
fn warm(word: &str) -> Value {
    let start = format!(
        "id=$(od -An -N4 -tx4 /dev/urandom); mkfifo /run/in; while read -r _ </run/in; do echo {word} $id >>/log; done"
    );
    json!({"name": "warm", "image_ref": "mayfly/base", "start": start, "ready": "[ -p /run/in ]", "memory_mb": 256, "previews": "public"})
}

fn ask(sandbox: &mayfly_qemu_tests::Sandbox) -> String {
    sandbox.sh("rm -f /log; echo >/run/in; until [ -s /log ]; do sleep 0.1; done; cat /log")
}

#[test]
fn a_warm_template_has_its_server_up_and_a_rebuild_disturbs_nothing() {
    let mut rig = Rig::start(&["--reconcile-seconds", "1"]);
    let api = rig.api();
    let first_size = rig.stored_files();
    let first = api.build(warm("first"), &[])["digest"].as_str().unwrap().to_owned();
    let one = api.create(json!({"template": "warm"}));
    let other = api.create(json!({"template": "warm"}));
    assert_eq!(one.created["previews"], "public");
    assert_eq!(one.created["memory_mb"], 256);
    assert_eq!(one.get("/diff").expect(200)["files"], json!([]));
    let answer = ask(&one);
    let snapshot = other.snapshot();
    assert!(answer.starts_with("first"), "the server was started again");
    assert_eq!(answer, ask(&other), "the server was started again");
    other.destroy();

    api.build(warm("second"), &[]);
    rig.kill();
    rig.serve();
    let newer = api.create(json!({"template": "warm", "memory_mb": 300}));
    let older = api.create(json!({"template": format!("warm@{:.19}", first)}));
    assert_eq!(newer.created["boot_mode"], "bake");
    assert!(ask(&newer).starts_with("second"));
    assert_eq!(ask(&older), answer);
    let mut versions = api.list("/v1/templates?versions=1");
    versions.retain(|version| version["name"] == "warm");
    assert!(versions[0]["expires_at"].is_null(), "{versions:?}");
    assert!(versions[1]["expires_at"].is_string(), "{versions:?}");
    let newest = format!("/v1/templates/warm@{}", api.build(warm("third"), &[])["digest"].as_str().unwrap());
    api.delete(&newest).expect(204);
    assert_eq!(api.get("/v1/templates/warm").expect(200)["expires_at"], Value::Null, "going back left it to expire");
    let backup = rig.scratch.join("backup");
    mayfly(&rig, &["backup", backup.to_str().unwrap()]);

    // What is in use outlasts its expiry.
    mayfly(&rig, &["template", "set", "warm", "--expires", "1s"]);
    until("its owner is warned", || {
        column(&api.get("/v1/events").expect(200), "action").contains(&"template.expiring".into())
    });
    assert_eq!(api.get("/v1/templates/warm").expect(200)["digest"], newer.created["template_digest"]);
    newer.destroy();
    until("it has expired", || api.get("/v1/templates/warm").expect(200)["digest"] == first);
    mayfly(&rig, &["template", "rm", "warm"]);
    api.post("/v1/sandboxes", json!({"template": "warm"})).refused(404, "unknown_template", "warm");
    let restored = api.restore(&snapshot);
    for sandbox in [one, older, restored] {
        assert_eq!(ask(&sandbox), answer);
        sandbox.destroy();
    }
    api.delete(&format!("/v1/snapshots/{snapshot}")).expect(204);
    until("the store is as it was", || rig.stored_files() == first_size);

    let mut second = Rig::empty(&[]);
    let mut restore = second.command(mayfly_qemu_tests::program("mayflyd"));
    restore
        .arg("restore")
        .arg(&backup)
        .arg("--data-dir")
        .arg(&second.data)
        .arg("--master-key-file")
        .arg(rig.data.join("master.key"));
    mayfly_qemu_tests::succeeded(&mut restore);
    std::fs::write(second.data.join("admin.key"), &api.key).unwrap();
    second.serve();
    assert_eq!(ask(&second.api().create(json!({"template": format!("warm@{first}")}))), answer);
}

#[test]
fn a_build_that_cannot_work_says_why_and_nobody_else_can_enter_or_see_it() {
    let rig = Rig::start(&[]);
    let api = rig.api();
    let first_size = rig.stored_files();
    for (fields, status, cause) in [
        (json!({"name": "Upper", "image_ref": "a"}), 400, "lower-case"),
        (json!({"name": "base", "image_ref": "a"}), 400, "taken"),
        (json!({"name": "a"}), 400, "give one of"),
        (json!({"name": "a", "image_ref": "a\nRUN b"}), 400, "not an image's name"),
        (json!({"name": "a", "image_ref": "a", "kernel": "6"}), 400, "`kernel`"),
        (json!({"name": "a", "image_ref": "a", "cpu": 64}), 400, "`cpu`"),
        (json!({"name": "a", "dockerfile": "#".repeat((1 << 20) + 1)}), 400, "`dockerfile`"),
        (json!({"name": "a", "dockerfile": "FROM mayfly/absent"}), 404, "absent"),
    ] {
        assert_contains(api.start_build(fields, &[]).expect(status)["error"].as_str().unwrap(), cause);
    }
    api.start_build(json!({"name": "a", "dockerfile": "FROM a"}), &[("../up", b"")]).refused(
        400,
        "invalid_request",
        "../up",
    );
    api.delete("/v1/templates/base").refused(409, "conflict", "built in");
    let with = |start, ready| json!({"name": "a", "image_ref": "mayfly/base", "start": start, "ready": ready, "ready_seconds": 600});
    api.fail_to_build(with("echo no such port >&2; exit 7", "false"), &[], "exited with 7\nno such port");

    let id = api.start_build(with("sleep 9999", "false"), &[]).expect(201)["id"].clone();
    let path = format!("/v1/templates/builds/{}", id.as_str().unwrap());
    assert_eq!(api.start_build(with("sleep 9999", "false"), &[]).expect(201)["id"], id);
    until("it has started", || api.get(&format!("{path}/logs")).text.contains("Running `start`"));
    let created = api.list("/v1/events").into_iter().rfind(|event| event["action"] == "sandbox.created").unwrap();
    let machine = api.sandbox(json!({"id": created["subject"]}));
    machine.post("/exec", json!({"cmd": "true"})).refused(403, "forbidden", id.as_str().unwrap());
    assert_eq!(api.list("/v1/sandboxes"), [(); 0].map(|()| Value::Null));
    mayfly(&rig, &["org", "create", "other"]);
    let stranger = rig.api_with(&mayfly(&rig, &["key", "create", "--org", "other"]));
    stranger.get(&format!("{path}/logs")).expect(404);
    stranger.post(&format!("{path}/cancel"), Value::Null).expect(404);

    assert_eq!(api.post(&format!("{path}/cancel"), Value::Null).expect(200)["error"], "the build was cancelled");
    assert_eq!(machine.get("/receipt").expect(200)["reason"], "build_ended");
    assert_eq!(rig.vmms().len(), 0);
    assert_eq!(rig.stored_files(), first_size);
    rig.assert_clean();
}

#[test]
fn a_build_that_two_callers_share_is_recorded_before_either_is_answered() {
    let rig = Rig::start(&[]);
    let api = rig.api();
    rig.arm("commit.build", "stall");
    let [first, second] = thread::scope(|scope| {
        let callers = [(); 2].map(|()| scope.spawn(|| api.start_build(warm("shared"), &[]).expect(201)));
        until("one of them records the build", || rig.steps().contains(&"commit.build".to_owned()));
        thread::sleep(Duration::from_secs(1));
        let is_answered = callers.iter().any(|caller| caller.is_finished());
        rig.disarm("commit.build");
        assert!(!is_answered, "a caller has the id of a build that is not in the ledger");
        callers.map(|caller| caller.join().unwrap())
    });
    assert_eq!(first["id"], second["id"]);
    assert_eq!(api.list("/v1/templates/builds").len(), 1);
}
