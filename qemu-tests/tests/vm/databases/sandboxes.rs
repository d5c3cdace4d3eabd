//! A database from a sandbox: its role, its own branch, and what its destroy takes with it.

use mayfly_qemu_tests::{Forge, Internet, Postgres, Rig, Sandbox, assert_contains, until};
use serde_json::{Value, json};

use crate::support::cli::up;

fn sql(sandbox: &Sandbox, statement: &str) -> String {
    sandbox.sh(&format!("psql $DATABASE_URL -XAtqc \"{statement}\""))
}

/// Gives the kind and the outcome of each line of a receipt that is about a database.
fn database_lines(receipt: &Value) -> Vec<String> {
    let line = |one: &Value| format!("{} {}", one["kind"].as_str().unwrap(), one["outcome"].as_str().unwrap());
    receipt["resources"].as_array().unwrap().iter().map(line).filter(|line| line.starts_with("database")).collect()
}

/// The template of databases has `psql`.
fn with_database(rig: &Rig, database: Value) -> Sandbox {
    rig.api().create(json!({"template": "postgresql", "network": {"egress": "none"}, "database": database}))
}

#[test]
fn a_sandbox_with_no_network_has_a_role_or_a_branch_that_its_destroy_takes() {
    let Some(postgres) = Postgres::find() else { return };
    let rig = Rig::start(&[]);
    let api = rig.api();
    let shop = api.create_database(json!({"name": "shop"}));
    postgres.sql(&shop.url, "CREATE TABLE notes AS SELECT 'source' AS note");

    let user = with_database(&rig, json!("shop"));
    let migration =
        "ALTER TABLE notes ADD size int; CREATE EXTENSION vector; CREATE TABLE made (); SELECT current_user";
    assert_eq!(sql(&user, migration), user.id);
    assert_contains(&user.sh("! psql $DATABASE_URL -c 'CREATE ROLE intruder' 2>&1"), "permission denied");
    assert_eq!(api.get(&shop.path("/deletion")).expect(200)["sandboxes"], json!([user.id]));

    let owner = with_database(&rig, json!({"name": "shop", "branch": true}));
    let branch_path = format!("/v1/databases/{}", owner.created["database"]["id"].as_str().unwrap());
    let branch = api.database(api.get(&branch_path).expect(200));
    sql(&owner, "UPDATE notes SET note = 'branch'");
    assert_eq!(postgres.sql(&branch.url, "SELECT note FROM notes"), "branch");
    assert_eq!(sql(&user, "SELECT note FROM notes"), "source");
    let theirs = user.created["database"]["url"].as_str().unwrap();
    assert_contains(&owner.sh(&format!("! psql '{theirs}' -c '' 2>&1")), "is not this sandbox's role");
    api.delete(&branch_path).refused(409, "conflict", "own branch");
    rig.assert_clean();

    assert_eq!(database_lines(&owner.destroy()), ["database_branch released", "database_role released"]);
    assert_contains(&postgres.try_sql(&branch.url, "SELECT 1").unwrap_err(), "password authentication failed");

    user.spawn(json!({"cmd": "psql $DATABASE_URL -c 'BEGIN; LOCK made; SELECT pg_sleep(3000)'"}));
    until("it holds a lock", || {
        postgres.sql(&shop.url, "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'") == "1"
    });
    assert_eq!(database_lines(&user.destroy()), ["database_role released"]);
    let left = format!("SELECT to_regrole('{}'), tableowner FROM pg_tables WHERE tablename = 'made'", user.id);
    assert_eq!(postgres.sql(&shop.url, &left), "|postgres");
    assert_eq!(api.list("/v1/databases").len(), 1);
    rig.assert_clean();
}

#[test]
#[ignore = "it forks and restores: run `./dev postgres-tests`"]
fn a_fork_gets_a_branch_of_its_own_a_restore_gets_none_and_a_failed_create_leaves_none() {
    let Some(postgres) = Postgres::find() else { return };
    let mut rig = Rig::start(&[]);
    let api = rig.api();
    let shop = api.create_database(json!({"name": "shop"}));
    let source = with_database(&rig, json!({"name": "shop", "branch": true}));
    sql(&source, "CREATE TABLE notes AS SELECT 'source' AS note");

    let fork = source.fork();
    let inherited = source.created["database"]["url"].as_str().unwrap();
    fork.sh(&format!("psql '{inherited}' -c \"UPDATE notes SET note = 'fork'\""));
    assert_eq!([sql(&fork, "TABLE notes"), sql(&source, "TABLE notes")], ["fork", "source"]);
    fork.destroy();

    let restored = api.restore(&source.snapshot());
    assert_eq!(restored.sh("echo \"<$DATABASE_URL>\""), "<>");
    assert_contains(&restored.sh(&format!("! psql '{inherited}' -c '' 2>&1")), "was not created with a `database`");
    restored.destroy();

    source.hibernate();
    rig.stop();
    rig.serve();
    assert_eq!(sql(&source, "TABLE notes"), "source");
    source.destroy();

    let failing = json!({"database": {"name": "shop", "branch": true}, "volumes": [{"name": "absent"}]});
    api.post("/v1/sandboxes", failing).refused(404, "not_found", "no volume");
    until("its branch is gone", || api.list("/v1/databases").len() == 1);

    // A role goes without waking its database, and is dropped before that serves again.
    let user = with_database(&rig, json!("shop"));
    sql(&user, "CREATE DATABASE closed");
    user.sh("psql ${DATABASE_URL/main/closed} -c 'CREATE TABLE made ()'");
    sql(&user, "ALTER DATABASE closed ALLOW_CONNECTIONS false");
    postgres.sql(&shop.url, "DROP DATABASE postgres");
    api.post(&shop.path("/hibernate"), Value::Null).expect(200);
    assert_eq!(database_lines(&user.destroy()), ["database_role released"]);
    assert_eq!(shop.get()["status"], "hibernated");
    assert_eq!(postgres.sql(&shop.url, &format!("SELECT to_regrole('{}') IS NULL", user.id)), "t");

    let orphan = with_database(&rig, json!("shop"));
    shop.delete();
    assert_contains(&orphan.sh("! psql $DATABASE_URL -c '' 2>&1"), "there is no database");
    rig.assert_clean();
    orphan.destroy();
    rig.assert_clean();
}

/// Answers each request with the notes that it finds, after adding one.
const APPLICATION: &str = r#"import http.server, os, subprocess
class Notes(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        sql = "INSERT INTO notes VALUES ('visited'); SELECT string_agg(note, ' ') FROM notes"
        notes = subprocess.check_output(["psql", os.environ["DATABASE_URL"], "-XAtqc", sql])
        self.send_response(200)
        self.end_headers()
        self.wfile.write(notes)
http.server.HTTPServer(("", 8000), Notes).serve_forever()
"#;

#[test]
#[ignore = "it builds an environment: run `./dev postgres-tests`"]
fn a_pull_requests_application_uses_its_own_branch_which_goes_when_that_is_closed() {
    let Some(postgres) = Postgres::find() else { return };
    let rig = Rig::start(&[]);
    let api = rig.api();
    let internet = Internet::attach(&rig);
    let settings = json!({"secrets": {"DATABASE_URL": "postgresql://production"}, "fork_templates": ["postgresql"]});
    let forge = Forge::attach(&rig, &internet, settings);
    let shop = api.create_database(json!({"name": "shop"}));
    postgres.sql(&shop.url, "CREATE TABLE notes AS SELECT 'seeded' AS note");

    let definition = json!({
        "image": "mayfly/postgresql", "forwardPorts": [8000], "postStartCommand": "python application.py",
        "customizations": {"mayfly": {"database": {"name": "shop", "branch": true}}},
    });
    let files = [(".devcontainer/devcontainer.json", &*definition.to_string()), ("application.py", APPLICATION)];
    let commit = forge.push("refs/heads/feature", &files);
    forge.git(&["push", "origin", "HEAD:refs/pull/7/head", "HEAD:refs/heads/main"]);
    let request = json!({"head": {"sha": commit, "ref": "feature", "repo": {"id": 1}}, "base": {"repo": {"id": 1}}});
    let event = |action| json!({"action": action, "number": 7, "pull_request": request});
    api.built(&forge.deliver("github", "pull_request", &event("opened"))["build"]);

    let (environment, _) = up(&rig, &["shop", "--ref", "pull/7"]);
    environment.hibernate();
    assert_eq!(environment.sh("curl --silent --fail localhost:8000"), "seeded visited");
    assert_eq!(sql(&environment, "SELECT current_user"), environment.id);
    let branch_id = environment.created["database"]["id"].as_str().unwrap();
    let branch = api.database(api.get(&format!("/v1/databases/{branch_id}")).expect(200));
    assert_eq!(postgres.sql(&branch.url, "SELECT count(*) FROM notes"), "2");
    assert_eq!(postgres.sql(&shop.url, "TABLE notes"), "seeded");

    // A stranger's commit cannot help itself to the data.
    forge.push("refs/pull/8/head", &[("stranger", "")]);
    let (strangers, _) = up(&rig, &["shop", "--ref", "pull/8"]);
    assert_contains(&strangers.created["warnings"].to_string(), "it has no database");
    assert!(!strangers.succeeds("psql $DATABASE_URL -c ''"));
    strangers.destroy();

    assert_eq!(forge.deliver("github", "pull_request", &event("closed"))["destroyed"], json!([environment.id]));
    assert_eq!(database_lines(&environment.await_receipt()), ["database_branch released", "database_role released"]);
    assert_contains(&postgres.try_sql(&branch.url, "SELECT 1").unwrap_err(), "password authentication failed");
    assert_eq!(api.list("/v1/databases").len(), 1);
    rig.assert_clean();
}
