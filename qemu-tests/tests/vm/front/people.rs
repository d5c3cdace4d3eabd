//! People, the role `developer`, and sharing.

use mayfly_qemu_tests::{Api, Forge, Internet, Provider, Rig, Sandbox, assert_contains};
use serde_json::{Value, json};

use crate::front::e2b::control;
use crate::front::previews::{SUFFIX, send, visit};
use crate::front::tenancy::{hibernated_marker_database, operations, save_markers, task, valid_body};
use crate::support::cli::{mayfly, new_person};
use crate::support::guests::serve_from;
use crate::support::json::column;

const E2B_ROUTES: &str = include_str!("../../../../supervisor/e2b/src/control/routes.rs");

fn id_of(made: &Value) -> String {
    made["id"].as_str().unwrap().to_owned()
}

/// One of each thing that a developer can own. Whatever has a name is called `marker`, but for the template.
struct Things {
    sandbox: Sandbox,
    ended: Sandbox,
    process: String,
    snapshot: String,
    build: String,
    run: String,
    file: String,
    key: String,
    database: String,
    backup: String,
}

impl Things {
    fn make(owner: &Api) -> Self {
        let ended = owner.create(json!({"metadata": {"a": "marker"}}));
        ended.destroy();
        let sandbox = owner.create(json!({"name": "marker", "secret_env": {"SECRET": "marker"}}));
        sandbox.put_file("path=/file", "marker").expect(200);
        let process = sandbox.spawn(json!({"cmd": "echo marker; sleep 3000", "pty": {"rows": 9, "cols": 9}}));
        let snapshot = id_of(&sandbox.post("/snapshots", json!({"name": "marker"})).expect(201));
        owner.create_volume("marker", 16);
        let build = id_of(&owner.build(json!({"name": "common", "image_ref": "mayfly/base"}), &[]));
        save_markers(owner);
        owner.post("/v1/connections", json!({"name": "marker", "type": "http", "url": "http://web.test/"})).expect(201);
        let file = id_of(&owner.post("/v1/files?name=marker", json!("marker")).expect(201));
        let run = id_of(&owner.result_of(&owner.start_run(task())));
        let key = id_of(&owner.get("/v1/me").expect(200)["key"]);
        let (database, backup) = hibernated_marker_database(owner);
        Self { sandbox, ended, process, snapshot, build, run, file, key, database, backup }
    }

    /// Gives what takes the place of `{id}` in a path of /v1 that begins with this word.
    fn id_for(&self, word: &str) -> &str {
        match word {
            "snapshots" => &self.snapshot,
            "runs" => &self.run,
            "databases" => &self.database,
            "files" => &self.file,
            "templates" => &self.build,
            _ => &self.sandbox.id,
        }
    }

    #[track_caller]
    fn assert_hidden_in(&self, text: &str, what: &str) {
        // That refusal repeats the name that it was given.
        let shown = text.replace("no workflow \\\"marker", "");
        let ids = [
            &self.sandbox.id,
            &self.ended.id,
            &self.snapshot,
            &self.build,
            &self.run,
            &self.file,
            &self.key,
            &self.database,
            &self.backup,
        ];
        assert!(!shown.contains("marker") && ids.iter().all(|id| !shown.contains(*id)), "{what}: {text}");
    }
}

fn try_each_route_of_v1(other: &Api, things: &Things) {
    for (method, template, operation) in operations(other) {
        let word = template.split('/').nth(2).unwrap_or_default();
        let name = match word {
            // It takes a signature instead of a key.
            "hooks" => continue,
            "templates" => "common",
            "repositories" => "shop",
            "keys" => &things.key,
            "databases" => &things.backup,
            "people" => "ada",
            "orgs" => "default",
            _ => "marker",
        };
        let parameters = operation["parameters"].as_array().cloned().unwrap_or_default();
        let query = parameters.iter().find_map(|parameter| match parameter["name"].as_str() {
            Some("path") => Some("?path=/file"),
            Some("port") => Some("?port=80"),
            Some("start") => Some("?start=2026-01-01T00:00:00Z"),
            _ => None,
        });
        let try_with = |id: &str| {
            let path = template.replace("{id}", id).replace("/processes/{process}", &things.process);
            let path = path.replace("{name}", name) + query.unwrap_or_default();
            other.send(&method, &path, valid_body(&operation))
        };
        let what = format!("{method} {template}");

        let id = things.id_for(word);
        let reply = try_with(id);
        if !template.contains('{') || what == "GET /v1/templates/{name}" {
            assert!(reply.status < 500, "{what}: {reply:?}");
            things.assert_hidden_in(&reply.text, &what);
            continue;
        }
        assert!([403, 404].contains(&reply.status), "{what}: {reply:?}");
        if template.contains("{id}") {
            let unknown = try_with("absent").text;
            for named in [id, &id[..12], "marker"] {
                assert_eq!(try_with(named).text.replace(named, "absent"), unknown, "{what} tells that {named} exists");
            }
        }
    }
}

fn try_each_route_of_e2b(other: &Api, things: &Things) {
    let templates: Vec<_> = E2B_ROUTES.split('"').filter(|text| text.starts_with('/')).collect();
    assert!(templates.len() >= 30, "{templates:?}");
    for template in templates {
        let word = template.trim_start_matches("/v2").split('/').nth(1).unwrap();
        let body = match template.rsplit('/').next() {
            Some("timeout") => json!({"timeout": 1}),
            _ => json!({}),
        };
        let names = match word {
            "sandboxes" => vec![&things.sandbox.id, "marker"],
            "templates" => vec![&things.snapshot, "marker"],
            _ => vec!["marker"],
        };
        for name in names {
            let path = template.replace("{id}", name).replace("{item}", &things.build);
            for method in ["GET", "POST", "PUT", "PATCH", "DELETE"] {
                let reply = control(&other.key, method, &path, body.clone());
                let what = format!("{method} {path}");
                // A link for an upload names nothing that exists yet.
                match template.contains('{') && !template.contains("/files/") {
                    true => assert!((400..500).contains(&reply.status), "{what}: {reply:?}"),
                    false => things.assert_hidden_in(&reply.text.replace(&path, ""), &what),
                }
            }
        }
    }
    control(&other.key, "DELETE", "/templates/common", Value::Null).expect(403);
    control(&other.key, "POST", "/templates/tags", json!({"target": "common", "tags": ["v1"]})).expect(403);
    control(&other.key, "POST", "/sandboxes", json!({"templateID": things.snapshot})).expect(404);
    let rules = json!({"web.test": [{"transform": {"headers": {"x-key": "${e2b.secrets.any}"}}}]});
    control(&other.key, "POST", "/sandboxes", json!({"templateID": "base", "network": {"rules": rules}})).expect(403);
}

fn try_each_tool_of_mcp(other: &Api, things: &Things) {
    let call = |method: &str, parameters: Value| {
        let message = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": parameters});
        let request = other.request("POST", "/mcp").header("Accept", "application/json, text/event-stream");
        let events = request.json(&message).send().unwrap().text().unwrap();
        let answer = events.lines().filter_map(|line| line.strip_prefix("data: ")).next_back().expect(&events);
        serde_json::from_str::<Value>(answer).unwrap()
    };
    let tools = call("tools/list", json!({}))["result"]["tools"].as_array().unwrap().clone();
    assert!(tools.len() >= 29);
    for tool in tools {
        let name = tool["name"].as_str().unwrap();
        let required = tool["inputSchema"]["required"].as_array().unwrap();
        let mut arguments = json!({});
        for field in required.iter().map(|field| field.as_str().unwrap()) {
            arguments[field] = match field {
                "id" if name == "read_run_file" => json!(things.file),
                "id" if name.ends_with("_run") => json!(things.run),
                "id" => json!(things.sandbox.id),
                "path" => json!("/file"),
                "run" => task(),
                _ if name == "upload_run_file" => json!("own"),
                _ => json!("marker"),
            };
        }
        match name {
            "exec" => arguments["cmd"] = "touch /intruded".into(),
            "update_workflow" => arguments["run"] = task(),
            _ => {}
        }
        let answer = call("tools/call", json!({"name": name, "arguments": arguments}));
        let names_anothers = arguments.as_object().unwrap().values().any(|value| value != "own");
        match names_anothers {
            true => assert!(answer["result"]["isError"] == true || answer["error"].is_object(), "{name}: {answer}"),
            false => things.assert_hidden_in(&answer.to_string(), name),
        }
    }
}

#[test]
fn no_route_of_any_front_door_shows_or_changes_anything_of_another_developer() {
    let rig = Rig::start(&SUFFIX);
    let internet = Internet::attach(&rig);
    let _forge = Forge::attach(&rig, &internet, json!({}));
    let _provider = Provider::attach(&rig.api(), 1);
    let ada = new_person(&rig, "ada", &[]);
    let things = Things::make(&ada);
    let Things { sandbox, .. } = &things;
    // A key with no person is its own owner, whatever it is called.
    let other = rig.api_with(&mayfly(&rig, &["key", "create", "ada", "--role", "developer"]));
    let lists = ["snapshots", "volumes", "connections", "workflows", "schedules", "files", "keys", "databases"];
    let all_of_adas = || lists.map(|kind| column(&ada.get(&format!("/v1/{kind}")).expect(200), "created_at"));
    let before = all_of_adas();

    try_each_route_of_v1(&other, &things);
    try_each_route_of_e2b(&other, &things);
    try_each_tool_of_mcp(&other, &things);
    send(visit("GET", sandbox, 3000, "/").bearer_auth(&other.key)).refused(401, "unauthorized", "cannot use");
    for (path, body) in [
        ("/v1/sandboxes", json!({"from_snapshot": things.snapshot})),
        ("/v1/sandboxes", json!({"from_snapshot": "marker"})),
        ("/v1/sandboxes", json!({"volumes": [{"name": "marker", "read_only": true}]})),
        ("/v1/sandboxes", json!({"volumes": [{"name": "marker", "copy": true}]})),
        ("/v1/sandboxes", json!({"connections": ["marker"]})),
        ("/v1/volumes", json!({"name": "stolen", "from_volume": "marker"})),
        ("/v1/environments", json!({"build": things.build})),
        ("/v1/sandboxes", json!({"database": "marker"})),
        ("/v1/sandboxes", json!({"database": {"name": things.database, "branch": true}})),
        ("/v1/sandboxes", json!({"volumes": [{"name": things.database, "copy": true}]})),
        ("/v1/databases", json!({"from_backup": things.backup})),
        ("/v1/runs", json!({"workflow": "marker"})),
        ("/v1/runs", json!({"prompt": "a", "model": "openai", "max_cost_micros": 0, "files": [things.file]})),
        ("/v1/runs", json!({"prompt": "a", "model": "openai", "max_cost_micros": 0, "connections": ["marker"]})),
    ] {
        other.post(path, body).refused(404, "not_found", "there is no");
    }
    other.post("/v1/sandboxes", json!({"owner": "ada"})).refused(403, "forbidden", "`owner`");
    other.post("/v1/volumes", json!({"name": "mayfly-build-cache", "size_mb": 16})).refused(403, "forbidden", "caches");
    let as_prebuild = json!({"name": "up-shop.0123abcd", "image_ref": "mayfly/base"});
    other.start_build(as_prebuild, &[]).refused(403, "forbidden", "prebuilds");
    for name in ["common", "code-interpreter"] {
        other.start_build(json!({"name": name, "image_ref": "mayfly/base"}), &[]).refused(
            403,
            "forbidden",
            "belongs to",
        );
    }

    assert_eq!(other.create(json!({"template": "common"})).sh("echo used"), "used");
    assert_eq!(column(&other.get("/v1/repositories").expect(200), "name"), ["shop"]);
    assert_eq!(all_of_adas(), before);
    assert_eq!(sandbox.get("").expect(200), sandbox.created);
    assert_eq!(sandbox.sh("test ! -e /intruded && pgrep -c sleep && cat /file"), "1\nmarker");
    let member = rig.api_with(&mayfly(&rig, &["key", "create"]));
    assert_eq!(member.sandbox(sandbox.created.clone()).sh("cat /file"), "marker");

    let reused = json!({"name": "reused", "type": "http", "url": "http://web.test/"});
    other.post("/v1/connections", reused.clone()).expect(201);
    let waiting = other.create(json!({"connections": ["reused"]}));
    assert_eq!(other.send("DELETE", "/v1/connections/reused", Value::Null).status, 204);
    ada.post("/v1/connections", reused).expect(201);
    assert_contains(&waiting.sh("curl -sm 5 http://169.254.77.1:7879/connections/reused/"), "has been deleted");
    control(&other.key, "POST", &format!("/sandboxes/{}/snapshots", waiting.id), json!({"name": "marker"})).expect(409);
}

#[test]
fn a_person_shares_within_a_quota_of_their_own_and_their_removal_ends_all_at_once() {
    let mut rig = Rig::start(&SUFFIX);
    let admin = rig.api();
    mayfly(&rig, &["org", "developer-quota", "default", "--sandboxes", "1"]);
    let ada = new_person(&rig, "ada@example.test", &[]);
    let bob = new_person(&rig, "bob", &["--sandboxes", "2", "--storage-mb", "64"]);
    let sandbox = serve_from(ada.create(json!({"name": "web"})));
    assert_eq!(sandbox.created["owner"], "ada@example.test");
    rig.kill();
    rig.serve();
    ada.post("/v1/sandboxes", json!({})).refused(429, "quota_exceeded", "ada@example.test's quota of `sandboxes` is 1");
    bob.create_volume("data", 48);
    bob.post("/v1/volumes", json!({"name": "more", "size_mb": 32})).refused(429, "quota_exceeded", "bob's quota");

    let share = |by: &Api, people: Value| by.send("PUT", "/v1/shares/web", json!({"people": people}));
    let bobs_way_in = bob.sandbox(sandbox.created.clone());
    share(&ada, json!(["nobody"])).refused(404, "not_found", "no person nobody");
    share(&ada, json!(["BOB"])).expect(200);
    assert_eq!(mayfly(&rig, &["share", "web"]), "bob");
    assert_eq!(bobs_way_in.sh("echo in"), "in");
    send(visit("GET", &sandbox, 3000, "/echo").bearer_auth(&bob.key)).expect(200);
    share(&bob, json!(["*"])).refused(403, "forbidden", "belongs to ada");
    bobs_way_in.post("/keys", json!({})).refused(403, "forbidden", "belongs to ada");
    bob.send("PATCH", &sandbox.path("/lifecycle"), json!({"owner": "bob"})).refused(403, "forbidden", "belongs to ada");
    let mut bobs_output = bobs_way_in.stream(json!({"cmd": "echo begun; sleep 3000"}));
    bobs_output.until_output("begun");
    mayfly(&rig, &["share", "web", "--remove", "bob"]);
    assert!(bobs_output.all(|(event, _)| event != "exit"));
    bobs_way_in.get("").expect(404);
    bob.send("PUT", "/v1/shares/data", json!({"people": ["*"]})).expect(200);
    ada.get("/v1/volumes/data").expect(200);
    ada.send("PATCH", "/v1/volumes/data", json!({"size_mb": 128})).refused(403, "forbidden", "belongs to bob");

    let brief = ada.post("/v1/keys", json!({"expires_in_seconds": 600})).expect(201);
    let brief = rig.api_with(brief["key"].as_str().unwrap());
    assert!(brief.post("/v1/keys", json!({})).expect(201)["expires_at"].is_string());
    brief.post("/v1/keys", json!({"expires_in_seconds": 601})).refused(403, "forbidden", "outlive");
    ada.post("/v1/keys", json!({"role": "member"})).expect(403);
    let make_admin = |by: &Api| {
        let request = by.request("POST", "/v1/keys").header("Idempotency-Key", "same").json(&json!({"role": "admin"}));
        request.send().unwrap().status()
    };
    let member = rig.api_with(&mayfly(&rig, &["key", "create"]));
    let carol = new_person(&rig, "carol", &["--role", "member"]);
    assert_eq!([&admin, &ada, &member, &carol].map(make_admin), [201, 403, 403, 403]);
    ada.post("/v1/keys", json!({"person": "bob"})).expect(403);
    let reader = bob.post("/v1/keys", json!({"role": "read_only"})).expect(201);
    let reader = rig.api_with(reader["key"].as_str().unwrap());
    assert_eq!(reader.list("/v1/sandboxes"), [] as [Value; 0]);
    let bobs_key = id_of(&bob.get("/v1/me").expect(200)["key"]);
    reader.send("DELETE", &format!("/v1/keys/{bobs_key}"), Value::Null).refused(403, "forbidden", "higher role");
    let own_key = sandbox.post("/keys", json!({})).expect(201);
    let own_key = rig.api_with(own_key["key"].as_str().unwrap());
    assert_eq!(own_key.sandbox(sandbox.created.clone()).sh("echo in"), "in");

    let mut output = sandbox.stream(json!({"cmd": "echo begun; sleep 3000"}));
    output.until_output("begun");
    assert_contains(&mayfly(&rig, &["people", "rm", "ada@example.test"]), &sandbox.id);
    assert!(output.all(|(event, _)| event != "exit"));
    for key in [&ada, &brief, &own_key] {
        key.get("/v1/me").refused(401, "unauthorized", "removed");
    }
    admin.post("/v1/keys", json!({"person": "ada@example.test"})).refused(409, "conflict", "removed");
    admin.send("PATCH", &sandbox.path("/lifecycle"), json!({"owner": "bob"})).expect(200);

    assert_eq!(bobs_way_in.destroy()["owner"], "bob");
}
