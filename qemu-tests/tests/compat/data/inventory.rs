//! Stores one of everything with a released supervisor.

use std::path::Path;

use mayfly_qemu_tests::{Api, Bucket, Forge, Internet, Provider, Reply, Rig, Sandbox, Turn, succeeded, until};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The value of the variable `TOKEN` in each sandbox.
pub const SANDBOX_SECRET: &str = "the-sandboxes-secret";
/// The header that the connection `api` adds to each request.
const CONNECTION_HEADER: &str = "Bearer the-connections-secret";
/// The header with which the hibernated sandbox's external resource is destroyed.
pub const RESOURCE_HEADER: &str = "Bearer the-resources-secret";
/// What the model answers, and what a run writes to its file.
pub const ANSWER: &str = "forty-two";
/// The longest that the settings allow, which is about 27 years.
const LONGEST_DAYS: &str = "10000";

/// A recorded ledger is opened for years, so nothing in it may grow too old to keep.
pub const RETENTION_FLAGS: [[&str; 2]; 4] = [
    ["--keep-receipts-days", LONGEST_DAYS],
    ["--keep-events-days", LONGEST_DAYS],
    ["--keep-usage-days", LONGEST_DAYS],
    ["--keep-runs-days", LONGEST_DAYS],
];

/// A host that runs a release, with the servers that its users depend on.
pub struct ReleasedHost {
    pub rig: Rig,
    pub internet: Internet,
    pub bucket: Bucket,
}

impl ReleasedHost {
    /// Gives `None` after saying that the test is skipped.
    pub fn start(programs: &Path) -> Option<Self> {
        let mut rig = Rig::empty(RETENTION_FLAGS.as_flattened());
        rig.programs = Some(programs.into());
        rig.flags.extend(["--price-cpu-hour", "3600000"].map(Into::into));
        let internet = Internet::attach(&rig);
        let bucket = Bucket::attach(&mut rig)?;
        rig.serve();
        Some(Self { rig, internet, bucket })
    }
}

/// The keys and ids of what was stored. The other things have fixed names.
#[derive(Serialize, Deserialize)]
pub struct Inventory {
    /// The operator's key. Its organization owns all but the volume `notes`.
    pub admin_key: String,
    /// A member's key in the organization `tenant`.
    pub tenant_key: String,
    pub revoked_key: String,
    /// A key that can use only the hibernated sandbox.
    pub sandbox_key: String,
    /// A sandbox with the volume `live`, whose program has counted to 1.
    pub running: String,
    /// A sandbox with the volume `asleep`, whose program has counted to 1.
    pub hibernated: String,
    pub destroyed: String,
    /// A snapshot on the host, whose program has counted to 2.
    pub snapshot: String,
    /// A snapshot in the bucket, whose program has counted to 1.
    pub remote_snapshot: String,
    /// The build of the template `warm`.
    pub build: String,
    pub run: String,
    /// The file that was uploaded for the run.
    pub input_file: String,
    /// The file that the run wrote.
    pub output_file: String,
}

fn text(value: &Value) -> String {
    value.as_str().unwrap().into()
}

pub fn sandbox(api: &Api, id: &str) -> Sandbox {
    api.sandbox(json!({"id": id}))
}

/// Runs the rig's CLI, which must succeed, and gives its output.
#[track_caller]
pub fn mayfly(rig: &Rig, arguments: &[&str]) -> String {
    succeeded(&mut rig.cli(arguments)).trim_end().into()
}

/// Calls the connection `api` from a sandbox that was given it, and checks that its secret went with the request.
#[track_caller]
pub fn assert_connection_works(sandbox: &Sandbox, internet: &Internet) {
    assert_eq!(sandbox.sh("curl --silent http://169.254.77.1:7879/connections/api/docs/a"), "hello");
    let request = internet.requests().pop().unwrap();
    assert_eq!(request.line, "GET /v1/docs/a");
    assert!(request.headers.iter().any(|header| header.ends_with(CONNECTION_HEADER)), "{request:?}");
}

/// Creates the volume `once` with an idempotency key, so that a repeat gets the first reply.
pub fn create_volume_once(api: &Api) -> Reply {
    let request = api.request("POST", "/v1/volumes").header("Idempotency-Key", "once");
    Reply::read(request.json(&json!({"name": "once", "size_mb": 16})).send().unwrap()).unwrap()
}

/// The model's server lives as long as the test does. The git server is gone once this returns.
pub fn store_everything(host: &ReleasedHost) -> Inventory {
    let api = host.rig.api();
    let tenant_key = store_tenant(&host.rig);
    let revoked_key = store_revoked_key(&api);
    create_volume_once(&api).expect(201);
    store_connection(&api);
    store_repository(host);
    let build = store_template(&api);

    // This moves all that has been saved so far to the bucket, so it comes before the rest is saved.
    let source = start_counting_sandbox(&api, "data");
    let remote_snapshot = take_snapshot(&source);
    mayfly(&host.rig, &["store", "tier", "--unused", "0"]);
    assert!(!host.bucket.objects().is_empty());
    source.count();
    let snapshot = take_snapshot(&source);
    source.destroy();

    let hibernated = start_counting_sandbox(&api, "asleep");
    let destroy = json!({"url": "http://web.test/database", "headers": {"Authorization": RESOURCE_HEADER}});
    hibernated.post("/resources", json!({"name": "database", "destroy": destroy})).expect(201);
    let sandbox_key = text(&hibernated.post("/keys", json!({"name": "own"})).expect(201)["key"]);
    hibernated.hibernate();

    let input_file =
        text(&api.post("/v1/files?name=question&expires_at=never", json!("six by seven")).expect(201)["id"]);
    let run = store_run(&api, &input_file);
    let running = start_counting_sandbox(&api, "live");

    Inventory {
        admin_key: api.key,
        tenant_key,
        revoked_key,
        sandbox_key,
        running: running.id,
        hibernated: hibernated.id,
        destroyed: source.id,
        snapshot,
        remote_snapshot,
        build,
        run: text(&run["id"]),
        input_file,
        output_file: text(&run["files"][0]["id"]),
    }
}

/// Makes an organization with settings of its own and a volume, and gives its key.
fn store_tenant(rig: &Rig) -> String {
    let api = rig.api();
    let quota = json!({"sandboxes": 3, "memory_mb": 4096, "storage_mb": 8192});
    api.post("/v1/orgs", json!({"name": "tenant", "quota": quota})).expect(201);
    api.send("PUT", "/v1/orgs/tenant/retention", json!({"snapshot_seconds": 86_400})).expect(200);
    api.send("PUT", "/v1/orgs/tenant/previews", json!({"previews": "public"})).expect(200);

    let key = text(&api.post("/v1/keys", json!({"org": "tenant", "name": "ci", "role": "member"})).expect(201)["key"]);
    rig.api_with(&key).create_volume("notes", 16);
    key
}

fn store_revoked_key(api: &Api) -> String {
    let key =
        api.post("/v1/keys", json!({"name": "lost", "role": "read_only", "expires_in_seconds": 86_400})).expect(201);
    api.delete(&format!("/v1/keys/{}", text(&key["id"]))).expect(200);
    text(&key["key"])
}

fn store_connection(api: &Api) {
    let connection = json!({
        "name": "api", "type": "http", "url": "http://web.test/v1", "description": "The documents",
        "headers": {"Authorization": CONNECTION_HEADER}, "methods": ["GET"], "paths": ["/docs/*"],
    });
    api.post("/v1/connections", connection).expect(201);
}

fn store_repository(host: &ReleasedHost) {
    let settings = json!({"branches": ["main"], "secrets": {"DEPLOY": "the-repositorys-secret"}, "allow_push": true});
    Forge::attach(&host.rig, &host.internet, settings);
}

/// Builds the template `warm`, whose server logs each line that it is sent. Gives the build's id.
fn store_template(api: &Api) -> String {
    let start = "mkfifo /run/in; while read -r line </run/in; do echo $line >>/log; done";
    let fields = json!({
        "name": "warm", "image_ref": "mayfly/base", "start": start, "ready": "[ -p /run/in ]", "memory_mb": 256,
        "owner": "platform",
    });
    text(&api.build(fields, &[])["id"])
}

/// Starts a sandbox with most of its options set, and a program that has counted to 1 on a new volume.
fn start_counting_sandbox(api: &Api, volume: &str) -> Sandbox {
    api.create_volume(volume, 32);
    let sandbox = api.create(json!({
        "ttl_seconds": 86_400, "on_idle": "hibernate", "owner": "someone", "metadata": {"volume": volume},
        "env": {"PLAIN": "value"}, "secret_env": {"TOKEN": SANDBOX_SECRET}, "volumes": [{"name": volume}],
        "network": {"egress": "allow", "allow": ["web.test"]}, "connections": ["api"],
    }));
    sandbox.sh("echo written >/file");
    sandbox.start_counter(&format!("/mnt/{volume}/log"));
    sandbox.count();
    sandbox
}

fn take_snapshot(sandbox: &Sandbox) -> String {
    text(&sandbox.post("/snapshots", json!({"owner": "someone", "expires_at": "never"})).expect(201)["id"])
}

/// Registers models, grants credits, saves the workflow `answer` with the schedule `leap-day`, and has the schedule
/// start one run. Also makes a run with a callback, and gives that one once it has ended.
fn store_run(api: &Api, input_file: &str) -> Value {
    let provider = Provider::attach(api, 1_000_000);
    let write = Turn::call("write_file", json!({"path": "/output/answer", "content": ANSWER}));
    provider.script("compute", [write, Turn::say(ANSWER)]);

    let task = json!({"prompt": "compute it", "model": "openai", "max_cost_micros": 100_000, "connections": ["api"]});
    let mut request = task.clone();
    request["shell"] = true.into();
    request["files"] = json!([input_file]);
    request["metadata"] = json!({"kind": "example"});
    request["callback"] = json!({"url": "http://web.test/callback", "secret": "whsec_c2lnbmluZy1rZXktZm9yLXRlc3Rz"});
    let path = api.start_run(request);
    let run = api.result_of(&path);
    assert_eq!(run["output"], ANSWER, "{run}");
    until("the callback is delivered", || !api.list(&format!("{path}/deliveries")).is_empty());

    let schema = json!({"type": "object"});
    api.post("/v1/workflows", json!({"name": "answer", "description": "Answers", "input_schema": schema, "run": task}))
        .expect(201);
    let schedule = json!({
        "name": "leap-day", "workflow": "answer", "cron": "0 0 29 2 *", "timezone": "Europe/Madrid", "input": {"day": 29},
        "max_cost_micros": 50_000,
    });
    api.post("/v1/schedules", schedule).expect(201);
    assert_schedule_runs(api);
    until("the runs' sandboxes are gone", || api.list("/v1/runs").iter().all(|run| run["destroyed_at"].is_string()));
    run
}

/// Starts the schedule by hand. That uses its workflow, the connection, the model with its key, and the credits.
#[track_caller]
pub fn assert_schedule_runs(api: &Api) {
    let started = api.post("/v1/schedules/leap-day/run", Value::Null).expect(201);
    let run = api.result_of(&format!("/v1/runs/{}", text(&started["id"])));
    assert_eq!(run["output"], ANSWER, "{run}");
}
