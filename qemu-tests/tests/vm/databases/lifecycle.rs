//! A database's owner, sizes, expiry and cost, and who may reach it.

use jiff::{SignedDuration, Timestamp};
use mayfly_qemu_tests::{Postgres, Rig, assert_contains, until};
use serde_json::{Value, json};

use crate::support::cli::{mayfly, new_person};
use crate::support::json::column;

#[test]
fn a_request_that_cannot_be_honoured_is_refused_by_name_and_leaves_nothing() {
    let rig = Rig::start(&[]);
    for (request, status, code, cause) in [
        (json!({"size": "2g"}), 400, "invalid_request", "`size`"),
        (json!({"memory_mb": 128}), 400, "impossible_size", "`memory_mb`"),
        (json!({"storage_mb": 16}), 400, "impossible_size", "`storage_mb`"),
        (json!({"name": "Shop"}), 400, "invalid_request", "lower-case"),
        (json!({"name": "db0123abcd"}), 400, "invalid_request", "start of an id"),
        (json!({"expires_at": "2020-01-01T00:00:00Z"}), 400, "invalid_request", "has passed"),
        (json!({"from_backup": "absent"}), 404, "not_found", "no backup"),
        (json!({"target_time": "2026-01-01T00:00:00Z"}), 400, "unsupported", "`target_time`"),
        (json!({"replicas": 2}), 400, "invalid_request", "replicas"),
    ] {
        rig.api().post("/v1/databases", request).refused(status, code, cause);
    }
    let both = json!({"database": "shop", "env": {"DATABASE_URL": "other"}});
    rig.api().post("/v1/sandboxes", both).refused(400, "invalid_request", "DATABASE_URL");
    rig.api().post("/v1/sandboxes", json!({"database": "shop"})).refused(404, "not_found", "no database");

    let ada = new_person(&rig, "ada", &["--storage-mb", "1000"]);
    ada.post("/v1/databases", json!({})).refused(429, "quota_exceeded", "ada's quota of `storage_mb`");
    let bob = new_person(&rig, "bob", &["--sandboxes", "1"]);
    bob.create(json!({}));
    bob.post("/v1/databases", json!({})).refused(429, "quota_exceeded", "bob's quota of `sandboxes`");
    assert_eq!(rig.api().list("/v1/databases"), [] as [Value; 0]);
    assert_eq!(rig.api().list("/v1/kept"), [] as [Value; 0]);
    rig.assert_clean();
}

#[test]
#[ignore = "it starts a database several times: run `./dev postgres-tests`"]
fn a_share_gives_branches_but_no_password_and_a_removed_owner_is_locked_out() {
    let Some(postgres) = Postgres::find() else { return };
    let rig = Rig::start(&[]);
    let ada = new_person(&rig, "ada", &[]);
    let bob = new_person(&rig, "bob", &[]);
    let shop = ada.create_database(json!({"name": "shop"}));
    postgres.sql(&shop.url, "CREATE TABLE notes AS SELECT 'kept' AS note");
    ada.post("/v1/databases", json!({"name": "shop"})).refused(409, "conflict", "already");

    mayfly(&rig, &["org", "developer-quota", "default", "--memory-mb", "1536"]);
    ada.create(json!({}));
    let resize = ada.send("PATCH", &shop.path(""), json!({"memory_mb": 1280}));
    resize.refused(429, "quota_exceeded", "keeps its earlier");
    assert_eq!([&shop.get()["status"], &shop.get()["memory_mb"]], [&json!("running"), &json!(1024)]);

    let reader = rig.api_with(&mayfly(&rig, &["key", "create", "--role", "read_only"]));
    assert_eq!(reader.get(&shop.path("")).expect(200)["password"], Value::Null);
    reader.get(&shop.path("/connection")).expect(403);
    // Its volume is reached only through the database, even by an admin.
    rig.api().delete(&format!("/v1/volumes/{}", shop.id)).expect(404);
    rig.api().post("/v1/volumes", json!({"name": "copy", "from_volume": shop.id})).expect(404);

    ada.send("PUT", "/v1/shares/shop", json!({"people": ["bob"]})).expect(200);
    assert_eq!(bob.get(&shop.path("")).expect(200)["connection_url"], Value::Null);
    bob.get(&shop.path("/connection")).refused(403, "forbidden", "ada's");
    bob.delete(&shop.path("")).refused(403, "forbidden", "belongs to ada");
    let branch = bob.database(bob.post("/v1/databases/shop/clone", Value::Null).expect(201));
    assert_eq!(branch.created["owner"], "bob");
    assert_eq!(postgres.sql(&branch.url, "TABLE notes"), "kept");

    let mut session = postgres.psql(&shop.url, "SELECT pg_sleep(3000)").spawn().unwrap();
    until("it is connected", || shop.get()["connections"] == 1);
    assert_contains(&mayfly(&rig, &["people", "rm", "ada"]), &shop.id);
    assert!(!session.wait().unwrap().success());
    assert_contains(&postgres.try_sql(&shop.url, "SELECT 1").unwrap_err(), "owner has been removed");

    mayfly(&rig, &["db", "set", "shop", "--owner", "bob"]);
    assert_contains(&postgres.try_sql(&shop.url, "SELECT 1").unwrap_err(), "password authentication failed");
    let handed_over = bob.database(bob.get(&shop.path("")).expect(200));
    assert_eq!(postgres.sql(&handed_over.url, "TABLE notes"), "kept");
}

#[test]
#[ignore = "it fills a database: run `./dev postgres-tests`"]
fn a_full_database_grows_and_is_billed_and_deleted_at_its_expiry() {
    let Some(postgres) = Postgres::find() else { return };
    let prices = ["--price-cpu-hour", "900000", "--price-storage-gib-month", "5000000000"];
    let rounds = ["--meter-seconds", "1", "--reconcile-seconds", "1", "--expiry-warning-seconds", "1"];
    let rig = Rig::start(&[&prices[..], &rounds].concat());
    let api = rig.api();
    let shop = api.create_database(json!({"name": "shop", "storage_mb": 256, "always_on": true}));
    postgres.sql(&shop.url, "CREATE TABLE notes AS SELECT 'kept' AS note; CREATE TABLE filler (text text)");
    postgres.sql(&shop.url, "ALTER TABLE filler ALTER text SET STORAGE EXTERNAL");
    let fill = "INSERT INTO filler SELECT repeat('x', 1000000) FROM generate_series(1, 20)";
    until("it is full", || postgres.try_sql(&shop.url, fill).is_err());
    assert_contains(&mayfly(&rig, &["db", "logs", "shop"]), "No space left on device");

    api.send("PATCH", &shop.path(""), json!({"storage_mb": 1024, "memory_mb": 512})).expect(200);
    postgres.sql(&shop.url, fill);
    assert_eq!(postgres.sql(&shop.url, "SELECT note, current_setting('shared_buffers') FROM notes"), "kept|128MB");
    api.send("PATCH", &shop.path(""), json!({"storage_mb": 512})).refused(400, "impossible_size", "cannot shrink");

    let soon = Timestamp::now() + SignedDuration::from_secs(3);
    api.send("PATCH", &shop.path(""), json!({"expires_at": soon})).expect(200);
    until("it has expired", || api.get(&shop.path("")).status == 404);
    let events = api.get(&format!("/v1/events?subject={}", shop.id)).expect(200);
    let actions = column(&events, "action");
    assert!(actions.contains(&"database.expiring".into()), "{actions:?}");

    let receipt = &events.as_array().unwrap().last().unwrap()["detail"];
    let of_machines: u64 =
        api.list("/v1/receipts").iter().map(|one| one["usage"]["cost_micros"].as_u64().unwrap()).sum();
    assert!(of_machines > 0 && receipt["cost_micros"].as_u64().unwrap() > of_machines, "{receipt} {of_machines}");
    rig.assert_no_machines();
    rig.assert_clean();
}
