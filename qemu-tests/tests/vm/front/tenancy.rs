//! Organizations, roles, quotas, events and idempotency.

use mayfly_qemu_tests::{Api, Events, Forge, Internet, Provider, Reply, Rig, URL, assert_contains, in_parallel, until};
use serde_json::{Value, json};

use crate::support::cli::{mayfly, new_org};
use crate::support::json::column;

/// Every operation in the OpenAPI document: its method, its path, and its description.
pub fn operations(api: &Api) -> Vec<(String, String, Value)> {
    let document = api.get("/v1/openapi.json").expect(200);
    let of_path = |(path, item): (&String, &Value)| {
        item.as_object()
            .unwrap()
            .iter()
            .map(|(method, operation)| (method.to_uppercase(), path.clone(), operation.clone()))
            .collect::<Vec<_>>()
    };
    document["paths"].as_object().unwrap().iter().flat_map(of_path).collect()
}

pub fn task() -> Value {
    json!({"prompt": "a task", "model": "openai", "max_cost_micros": 0})
}

/// Saves a workflow and a schedule, both named `marker`.
pub fn save_markers(api: &Api) {
    api.post("/v1/workflows", json!({"name": "marker", "run": task()})).expect(201);
    api.post("/v1/schedules", json!({"name": "marker", "workflow": "marker", "cron": "0 0 1 1 *"})).expect(201);
}

/// Makes a database named `marker` that holds no machine, and gives its id and that of a backup of it.
pub fn hibernated_marker_database(api: &Api) -> (String, String) {
    let database = api.create_database(json!({"name": "marker"}));
    api.post(&database.path("/hibernate"), Value::Null).expect(200);
    let backup = api.post(&database.path("/backups"), Value::Null).expect(201);
    (database.id, backup["id"].as_str().unwrap().into())
}

/// A body that the operation accepts, so that a refusal can only be about who is asking.
pub fn valid_body(operation: &Value) -> Value {
    let schema = &operation["requestBody"]["content"]["application/json"]["schema"]["$ref"];
    match schema.as_str().and_then(|name| name.rsplit('/').next()) {
        None => Value::Null,
        Some("Exec") => json!({"cmd": "touch /intruded"}),
        Some("RunCode") => json!({"code": "open('/intruded', 'w')"}),
        Some("SendSignal") => json!({"signal": "KILL"}),
        Some("TerminalSize") => json!({"rows": 1, "cols": 1}),
        Some("NetworkPolicy") => json!({"egress": "none"}),
        Some("ChangeLifecycle") => json!({"ttl_seconds": 1}),
        Some("RegisterResource") => json!({"name": "planted", "destroy": {"url": "http://203.0.113.80/"}}),
        Some("AbandonResource" | "CreateOrg") => json!({"name": "marker"}),
        Some("Acknowledge") => json!({"offset": 0}),
        Some("SetIdentityProvider") => json!({"issuer": "https://absent.test", "client_id": "own"}),
        Some("CreatePerson") => json!({"name": "own"}),
        Some("Shares") => json!({"people": ["*"]}),
        Some("CreateVolume") => json!({"name": "own", "size_mb": 16}),
        Some("SetPreviews") => json!({"previews": "public"}),
        Some("CreateLink") => json!({"port": 80}),
        Some("SshKey") => json!({"public_key": "ssh-ed25519 AAAA"}),
        Some("RegisterRepo") => json!({"url": "http://absent.test/a.git"}),
        Some("Prebuild") => json!({"repository": "shop"}),
        Some("CreateRun") => task(),
        Some("SaveWorkflow") => json!({"name": "own", "run": task()}),
        Some("CreateSchedule") => json!({"name": "own", "workflow": "marker", "cron": "0 0 1 1 *"}),
        Some("PreviewSchedule") => json!({"cron": "@daily"}),
        Some("CreateConnection") => json!({"name": "own", "type": "http", "url": "http://203.0.113.80/"}),
        Some("RegisterModel") => json!({"name": "own", "api": "openai", "base_url": "http://127.0.0.1:9/"}),
        Some("AddCredits") => json!({"amount_micros": 1}),
        Some("CreateTrustRule") => {
            json!({"name": "own", "issuer": "https://203.0.113.80", "audience": "own", "claims": {"sub": "job"}})
        }
        Some("SetDrain") => json!({"draining": true}),
        Some("HostConfigText") => json!({"toml": ""}),
        Some("Reset") => json!({"hostname": "host"}),
        Some(_) => json!({}),
    }
}

#[test]
fn no_route_shows_or_changes_anything_of_another_organization() {
    let rig = Rig::start(&[]);
    let victim = new_org(&rig, "victim", &[]);
    let intruder = new_org(&rig, "intruder", &[]);
    let ended = victim.create(json!({"metadata": {"a": "marker"}}));
    ended.destroy();
    let sandbox = victim.create(json!({"metadata": {"a": "marker"}}));
    sandbox.put_file("path=/file", "marker").expect(200);
    sandbox.post("/resources", json!({"name": "marker", "destroy": {"url": "http://203.0.113.80/"}})).expect(201);
    let process = sandbox.spawn(json!({"cmd": "echo marker; sleep 3000", "pty": {"rows": 9, "cols": 9}}));
    victim.create_volume("marker", 16);
    let snapshot = sandbox.snapshot();
    let build =
        victim.build(json!({"name": "marker", "image_ref": "mayfly/base"}), &[])["id"].as_str().unwrap().to_owned();
    let internet = Internet::attach(&rig);
    let forge = Forge::attach_for(victim.clone(), &rig, &internet, json!({"secrets": {"marker": "value"}}));
    let hook = forge.registered["id"].as_str().unwrap().to_owned();
    let _provider = Provider::attach(&rig.api(), 1);
    save_markers(&victim);
    victim.post("/v1/connections", json!({"name": "marker", "type": "http", "url": "http://web.test/"})).expect(201);
    let id_of = |made: Value| made["id"].as_str().unwrap().to_owned();
    let file = id_of(victim.post("/v1/files?name=marker", json!("marker")).expect(201));
    let run = id_of(victim.result_of(&victim.start_run(task())));
    let (database, backup) = hibernated_marker_database(&victim);
    let me = victim.get("/v1/me").expect(200);
    let events = victim.list("/v1/events");
    let [key, org] = ["key", "org"].map(|part| me[part]["id"].as_str().unwrap());

    let all = operations(&intruder);
    assert!(all.len() >= 80, "{}", all.len());
    for (method, template, operation) in all {
        let takes = |name: &str| {
            operation["parameters"].as_array().is_some_and(|all| all.iter().any(|parameter| parameter["name"] == name))
        };
        let (id, name) = match template.split('/').nth(2) {
            Some("snapshots") => (&snapshot, ""),
            Some("volumes" | "connections" | "workflows" | "schedules") => (&sandbox.id, "marker"),
            Some("runs") => (&run, ""),
            Some("databases") => (&database, backup.as_str()),
            Some("files") => (&file, ""),
            Some("templates") => (&build, "marker"),
            Some("repositories") => (&hook, "shop"),
            // It takes a signature instead of a key.
            Some("hooks") => continue,
            Some("keys") => (&sandbox.id, key),
            _ => (&sandbox.id, org),
        };
        let path = template.replace("{id}", id).replace("/processes/{process}", &process).replace("{name}", name);
        let path = path.replace("{host}", "host-1");
        assert!(!path.contains('{'), "this test does not know how to fill in {template}");
        let path = if takes("path") {
            format!("{path}?path=/file")
        } else if takes("port") {
            format!("{path}?port=80")
        } else if takes("start") {
            format!("{path}?start=2026-01-01T00:00:00Z")
        } else {
            path
        };
        let send = |api: &Api, path: &str| api.send(&method, path, valid_body(&operation));

        let reply = send(&intruder, &path);
        if template.contains('{') {
            assert!([403, 404].contains(&reply.status), "{method} {path}: {reply:?}");
        } else {
            let allowed: &[u16] = match (&*method, &*path) {
                // Only an appliance has an authority, which is public. The others lack an upload or a build.
                (_, "/v1/host/ca" | "/v1/imports/volume" | "/v1/templates/build") => &[400],
                (_, "/v1/prebuilds/directory" | "/v1/environments") => &[400],
                (_, "/v1/prebuilds") | ("POST", "/v1/schedules") => &[404],
                ("POST", "/v1/files") => &[400],
                ("POST", "/v1/repositories") => &[424],
                _ => &[200, 201, 403],
            };
            assert!(allowed.contains(&reply.status), "{method} {path}: {reply:?}");
            // That refusal repeats the name that it was given.
            let shown = reply.text.replace("no workflow \\\"marker", "");
            let secrets = [
                "marker",
                "victim",
                &sandbox.id,
                &ended.id,
                &snapshot,
                &build,
                &hook,
                &run,
                &file,
                &database,
                &backup,
                key,
                org,
            ];
            assert!(secrets.iter().all(|secret| !shown.contains(secret)), "{method} {path}: {reply:?}");
        }
        if template.contains("{id}") {
            let unknown = send(&intruder, &path.replace(id, "absent"));
            assert_eq!(reply.text.replace(id, "absent"), unknown.text, "{method} {path} tells that it exists");
        }
        if takes("org") {
            let separator = if path.contains('?') { '&' } else { '?' };
            assert_eq!(send(&intruder, &format!("{path}{separator}org=victim")).status, 403, "{method} {path}");
        }
        assert_eq!(
            send(&rig.api_with("none"), &path).status,
            if path == "/readyz" { 200 } else { 401 },
            "{method} {path}"
        );
    }
    intruder.post("/v1/keys", json!({"org": "victim"})).expect(403);
    for (path, body) in [
        ("/v1/sandboxes", json!({"from_snapshot": snapshot})),
        ("/v1/sandboxes", json!({"volumes": [{"name": "marker", "read_only": true}]})),
        ("/v1/volumes", json!({"name": "stolen", "from_volume": "marker"})),
        ("/v1/environments", json!({"build": build})),
        ("/v1/prebuilds", json!({"repository": hook})),
        ("/v1/sandboxes", json!({"database": "marker"})),
        ("/v1/sandboxes", json!({"database": {"name": database, "branch": true}})),
        ("/v1/databases", json!({"from_backup": backup})),
        ("/v1/sandboxes", json!({"connections": ["marker"]})),
        ("/v1/runs", json!({"workflow": "marker"})),
        ("/v1/runs", json!({"prompt": "a", "model": "openai", "max_cost_micros": 0, "files": [file]})),
    ] {
        intruder.post(path, body).refused(404, "not_found", "there is no");
    }
    intruder.post("/v1/sandboxes", json!({"template": "marker"})).refused(404, "unknown_template", "marker");
    intruder.start_build(json!({"name": "stolen", "image_ref": "mayfly/marker"}), &[]).expect(404);
    intruder.get("/v1/usage?org=*").expect(403);
    for path in [
        ended.path("/receipt"),
        format!("/v1/receipts?after={}", ended.id),
        format!("/v1/sandboxes?after={}", sandbox.id),
    ] {
        intruder.get(&path).refused(404, "not_found", "no sandbox");
    }

    assert_eq!(victim.list("/v1/events"), events);
    assert_eq!(sandbox.get("").expect(200), sandbox.created);
    assert_eq!(sandbox.sh("test ! -e /intruded && pgrep -c sleep && cat /file"), "1\nmarker");
}

#[test]
#[ignore = "it takes a minute or more: run `./dev slow-tests`"]
fn schemathesis_finds_no_server_error() {
    let rig = Rig::start(&[]);
    let Some(mut python) = rig.python() else { return };
    // The quota leaves room for one sandbox, so that generated creates are checked in full but bake nothing.
    let tenant = new_org(&rig, "fuzzed", &["--sandboxes", "1"]);
    let sandbox = tenant.create(json!({"network": {"egress": "none"}}));
    let process = sandbox.spawn(json!({"cmd": "true"}));
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/python/fuzz_api.py"));
    let output =
        python.args([URL, &rig.api().key, &tenant.key, &sandbox.id, &process["/processes/".len()..]]).output().unwrap();
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
    assert!(!rig.log().contains("panicked"));
}

#[test]
fn roles_expiry_and_revocation_hold() {
    let mut rig = Rig::start(&[]);
    let key = |flags: &[&str]| rig.api_with(&mayfly(&rig, &[&["key", "create"], flags].concat()));
    let reader = key(&["--role", "read-only"]);
    let member = key(&[]);
    let brief = key(&["--expires-in", "1"]);
    let sandbox = member.create(json!({}));
    for (method, path, operation) in operations(&reader) {
        let enters =
            ["/fs", "/processes", "/export", "/v1/backup", "/ports", "/tunnel", "/ssh", "/diff", "/files/", "/repl"]
                .iter()
                .any(|part| path.contains(part));
        if (method != "GET" || enters) && !["/v1/hooks/{id}", "/v1/schedules/preview"].contains(&&*path) {
            reader.send(&method, &path.replace("{id}", &sandbox.id), valid_body(&operation)).refused(
                403,
                "forbidden",
                "this needs",
            );
        }
    }
    for path in [&sandbox.path("/logs"), "/v1/sandboxes", "/v1/usage", "/v1/events", "/metrics"] {
        assert_eq!(reader.get(path).status, 200);
    }
    for (method, path) in [
        ("POST", "/v1/keys"),
        ("GET", "/v1/audit"),
        ("PUT", "/v1/drain"),
        ("POST", &sandbox.path("/resources/abandon")),
    ] {
        member.send(method, path, Value::Null).refused(403, "forbidden", "admin");
    }
    until("the key has expired", || brief.get("/v1/me").text.contains("has expired"));

    let id = |api: &Api| api.get("/v1/me").expect(200)["key"]["id"].as_str().unwrap().to_owned();
    let following = Events::new(reader.request("GET", "/v1/events?follow=true"));
    mayfly(&rig, &["key", "revoke", &id(&reader)]);
    reader.get("/v1/me").refused(401, "unauthorized", "revoked");
    assert_eq!(following.last().unwrap().1["code"], "unauthorized");
    assert_contains(&mayfly(&rig, &["key", "ls"]), "revoked");

    // An operator who revokes the last admin key gets a new one by restarting.
    let old = rig.api();
    mayfly(&rig, &["key", "revoke", &id(&old)]);
    rig.stop();
    rig.serve();
    assert_eq!(old.get("/v1/keys").status, 401);
    assert_eq!(rig.api().get("/v1/keys").status, 200);
}

#[test]
fn quotas_hold_under_a_race_and_across_a_restart() {
    let mut rig = Rig::start(&[]);
    let tenant = new_org(&rig, "small", &["--sandboxes", "2"]);
    let mut statuses = in_parallel(6, 6, |_| tenant.post("/v1/sandboxes", json!({})).status);
    statuses.sort();
    assert_eq!(statuses, [201, 201, 429, 429, 429, 429]);
    rig.kill();
    rig.serve();
    for (flag, limit, cause) in [
        ("--sandboxes", "2", "`sandboxes`"),
        ("--memory-mb", "1500", "`memory_mb`"),
        ("--storage-mb", "9000", "`storage_mb`"),
    ] {
        mayfly(&rig, &["org", "quota", "small", flag, limit]);
        tenant.post("/v1/sandboxes", json!({})).refused(429, "quota_exceeded", cause);
    }
    tenant.post("/v1/sandboxes", json!({"disk_mb": 9001})).refused(400, "impossible_size", "`storage_mb`");
    rig.create();
    tenant.sandbox(tenant.list("/v1/sandboxes").remove(0)).destroy();
    tenant.create(json!({}));
}

#[test]
fn the_event_log_says_who_did_what_and_can_be_followed() {
    let rig = Rig::start(&[]);
    let api = new_org(&rig, "team", &[]);
    let mut followed = Events::new(api.request("GET", "/v1/events?follow=1").header("Last-Event-ID", "2"));
    let sandbox = api.create(json!({}));
    sandbox.sh("echo private words");
    sandbox.put_file("path=/file", "x").expect(200);
    api.send("PUT", &sandbox.path("/network"), json!({"egress": "none"})).expect(200);
    sandbox.destroy();

    let events = api.get(&format!("/v1/events?subject={}", sandbox.id)).expect(200);
    let actions =
        ["sandbox.created", "command.started", "file.written", "sandbox.changed", "sandbox.ended", "sandbox.destroyed"];
    assert_eq!(column(&events, "action"), actions);
    let key = api.get("/v1/me").expect(200)["key"]["id"].as_str().unwrap().to_owned();
    assert_eq!(column(&events, "actor"), [&*key, &key, &key, &key, &key, ""]);
    assert!(!events.to_string().contains("private words"));
    assert_eq!(followed.by_ref().take(6).map(|(_, event)| event).collect::<Value>(), events);
    assert_eq!(column(&api.get("/v1/events?limit=2").expect(200), "action"), ["org.created", "key.created"]);
    assert_contains(&mayfly(&rig, &["events", "--org", "team"]), "sandbox.destroyed");

    let ledger = rusqlite::Connection::open(rig.data.join("ledger.db")).unwrap();
    assert_contains(&ledger.execute("UPDATE events SET actor = NULL", []).unwrap_err().to_string(), "append-only");
}

#[test]
fn a_repeated_request_creates_one_thing() {
    let rig = Rig::start(&[]);
    let post = |api: &Api, path: &str, key: &str, body: Value| {
        Reply::read(api.request("POST", path).header("Idempotency-Key", key).json(&body).send().unwrap()).unwrap()
    };
    let api = rig.api();
    rig.arm("identify", "fail");
    post(&api, "/v1/sandboxes", "one", json!({})).expect(500);
    rig.disarm("identify");
    let replies = in_parallel(4, 4, |_| post(&api, "/v1/sandboxes", "one", json!({})).expect(201));
    assert!(replies.iter().all(|reply| *reply == replies[0]));
    assert_eq!(api.list("/v1/sandboxes").len(), 1);
    post(&api, "/v1/sandboxes", "one", json!({"cpu": 1})).refused(422, "idempotency_mismatch", "Idempotency-Key");
    post(&api, "/v1/sandboxes", &"k".repeat(256), json!({})).refused(400, "invalid_request", "Idempotency-Key");
    assert_ne!(
        post(&new_org(&rig, "other", &[]), "/v1/sandboxes", "one", json!({})).expect(201)["id"],
        replies[0]["id"]
    );

    let sandbox = api.sandbox(replies[0].clone());
    let _provider = Provider::attach(&api, 1);
    save_markers(&api);
    let form = json!({"name": "app", "image_ref": "mayfly/base", "memory_mb": 128});
    let send = || api.build_request(form.clone(), &[]).header("Idempotency-Key", "build").send().and_then(Reply::read);
    let build = send().unwrap().expect(201);
    let again = send().unwrap().expect(201);
    assert_eq!(api.built(&build["id"])["id"], again["id"]);
    assert_eq!(api.list("/v1/templates/builds").len(), 1);
    // These need an upload, a git server, the interpreter or a database.
    let is_plain = |path: &str| {
        !["imports", "templates", "prebuilds", "repositories", "repl", "databases"]
            .iter()
            .any(|kind| path.contains(kind))
    };
    let creates = operations(&api)
        .into_iter()
        .filter(|(_, path, operation)| operation["responses"]["201"].is_object() && is_plain(path));
    for (_, path, operation) in creates {
        let target = path.replace("{id}", &sandbox.id).replace("{name}", "marker").replace("/files", "/files?name=a");
        let body = if path == "/v1/environments" {
            json!({"build": build["id"]})
        } else {
            valid_body(&operation).as_object().cloned().unwrap_or_default().into()
        };
        let first = post(&api, &target, &path, body.clone());
        let again = post(&api, &target, &path, body.clone());
        assert_eq!(first.expect(201), again.expect(201), "{path}");
        assert!(again.headers.contains_key("idempotent-replayed"));
    }
    assert_eq!([api.list("/v1/sandboxes"), api.list(&sandbox.path("/processes"))].map(|all| all.len()), [5, 1]);
    assert_eq!(["/v1/runs", "/v1/files"].map(|list| api.list(list).len()), [2, 1]);
}
