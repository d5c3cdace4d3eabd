use mayfly_ledger::vault::{Sealed, Vault};
use mayfly_ledger::{Connection, Json, Ledger, change, rows};
use proptest::prelude::*;

use crate::db::{definitions, membership, outbox};
use crate::protocol::changes::Definitions;

fn member_ledger(directory: &tempfile::TempDir, name: &str) -> Connection {
    let path = directory.path().join(name);
    drop(Ledger::open(&path).unwrap());
    let db = Connection::open(path).unwrap();
    db.execute_batch("PRAGMA synchronous = OFF; INSERT INTO orgs (id, name, operator, quota, created_at) VALUES ('o', 'o', 0, '{}', 0)")
        .unwrap();
    membership::insert(&db).unwrap();
    outbox::install(&db).unwrap();
    db
}

/// Each secret's name, with its value as this host can open it.
fn secrets(db: &Connection, vault: &Vault) -> Vec<(String, u8)> {
    let all: Vec<(String, String, Json<Sealed>)> =
        rows(db, "SELECT id, name, sealed FROM secrets ORDER BY name", [], |row| row.try_into()).unwrap();
    all.into_iter().map(|(id, name, Json(sealed))| (name, vault.open(db, &id, &sealed).unwrap())).collect()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(16))]

    #[test]
    fn another_host_gets_the_same_definitions_under_its_own_master_key_and_sends_none_back(
        steps in prop::collection::vec((0..3u8, prop::option::of(0..9u8), any::<bool>()), 1..24),
    ) {
        let directory = tempfile::tempdir().unwrap();
        let [writer, reader] = ["writer", "reader"].map(|name| member_ledger(&directory, name));
        let [writers_vault, readers_vault] = [1, 2].map(|byte| Vault::new([byte; 32]));
        let mut sent = 0;
        let last = steps.len() - 1;
        for (step, (name, value, is_sent)) in steps.into_iter().enumerate() {
            let name = name.to_string();
            change(&writer, "DELETE FROM secrets WHERE name = ?", [&name]).unwrap();
            if let Some(value) = value {
                let id = format!("secret{step}");
                let sealed = writers_vault.seal(&writer, &id, &value).unwrap();
                change(&writer, "INSERT INTO secrets VALUES (?, 'o', ?, '{}', ?)", (id, name, Json(sealed))).unwrap();
            }
            if !is_sent && step != last {
                continue;
            }

            let mut batch = Definitions::default();
            for pending in outbox::pending(&writer, sent, 1000).unwrap() {
                sent = pending.number;
                batch.changed.push(definitions::proposal(&writer, &writers_vault, &pending).unwrap().unwrap().definition);
            }
            definitions::apply(&reader, &readers_vault, &batch, 0).unwrap();
            prop_assert_eq!(secrets(&reader, &readers_vault), secrets(&writer, &writers_vault));
        }
        prop_assert!(!outbox::has_more(&reader, 0).unwrap());
        let keys: i64 = reader.query_row("SELECT count(*) FROM owner_keys", [], |row| row.get(0)).unwrap();
        prop_assert_eq!(keys as usize, secrets(&reader, &readers_vault).len());
    }
}
