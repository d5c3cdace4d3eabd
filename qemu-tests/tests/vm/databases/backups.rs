//! Backups: on a schedule, in the bucket, restored, expired, and deleted with their database.

use mayfly_qemu_tests::{Postgres, assert_contains, eventually, until};
use serde_json::{Value, json};

use crate::support::cli::{mayfly, outcome};
use crate::support::hosts::rig_with_bucket;
use crate::support::json::column;

#[test]
#[ignore = "it needs a bucket and two databases: run `./dev postgres-tests`"]
fn a_scheduled_backup_goes_to_the_bucket_restores_as_a_new_database_and_expires() {
    let Some(postgres) = Postgres::find() else { return };
    let Some((rig, bucket)) = rig_with_bucket(&["--reconcile-seconds", "1", "--expiry-warning-seconds", "1"]) else {
        return;
    };
    let api = rig.api();
    let shop = api.create_database(json!({"name": "shop"}));
    let backups = || api.list(&shop.path("/backups"));
    postgres.sql(&shop.url, "CREATE TABLE notes AS SELECT 'before' AS note");

    mayfly(&rig, &["db", "set", "shop", "--backup-every", "2s", "--keep-backups", "5s"]);
    let scheduled = eventually("a backup is taken", || backups().pop().ok_or("there is none"));
    mayfly(&rig, &["db", "set", "shop", "--no-backups", "--keep-backups", "1d"]);
    until("it has expired", || backups().iter().all(|backup| backup["id"] != scheduled["id"]));

    mayfly(&rig, &["db", "hibernate", "shop"]);
    let backup = mayfly(&rig, &["db", "backup", "shop"]);
    assert_eq!(shop.get()["status"], "hibernated");
    postgres.sql(&shop.url, "UPDATE notes SET note = 'after'");
    until("only it is left, in the bucket", || column(&json!(backups()), "location") == ["remote"]);
    assert!(!bucket.objects().is_empty());
    assert_eq!(api.list("/v1/snapshots"), [] as [Value; 0]);
    api.post("/v1/sandboxes", json!({"from_snapshot": backup})).expect(404);

    let restored = mayfly(&rig, &["db", "create", "restored", "--from-backup", &backup]);
    assert_eq!(postgres.sql(&restored, "TABLE notes"), "before");
    assert_eq!(postgres.sql(&shop.url, "TABLE notes"), "after");
    assert_contains(&mayfly(&rig, &["db", "rm", "shop", "--dry-run"]), "Backups that are deleted too: 1");

    until("it is back in the bucket", || column(&json!(backups()), "location") == ["remote"]);
    bucket.set_reachable(&rig, false);
    assert_contains(&outcome(&mut rig.cli(&["db", "rm", "shop"])).2, "is not gone yet");
    assert_eq!(shop.get()["status"], "deleting");
    assert_contains(&postgres.try_sql(&shop.url, "SELECT 1").unwrap_err(), "password authentication failed");
    bucket.set_reachable(&rig, true);
    until("it is gone", || api.get(&shop.path("")).status == 404);
    assert_eq!(bucket.objects(), [] as [String; 0]);
    assert_eq!(postgres.sql(&restored, "TABLE notes"), "before");
    rig.assert_clean();
}
