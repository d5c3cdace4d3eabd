//! Writes a ledger as SQL text.

use std::path::Path;

use rusqlite::Connection;

/// The SQL that makes an equal database. The triggers come last, so that the inserts set off none.
pub fn dump(path: &Path) -> String {
    let db = Connection::open(path).unwrap();
    let version: i64 = db.pragma_query_value(None, "user_version", |row| row.get(0)).unwrap();
    let mut statements = vec!["PRAGMA foreign_keys = OFF".into(), "BEGIN".into()];
    statements.push(format!("PRAGMA user_version = {version}"));
    statements.extend(column(&db, "SELECT sql FROM sqlite_schema WHERE type = 'table'"));

    // The table `reserve` holds only filler.
    for table in column(&db, "SELECT name FROM sqlite_schema WHERE type = 'table' AND name != 'reserve'") {
        let values = column(&db, &format!("SELECT 'quote(\"' || name || '\")' FROM pragma_table_info('{table}')"));
        let rows = column(&db, &format!("SELECT concat_ws(', ', {}) FROM {table} ORDER BY rowid", values.join(", ")));
        statements.extend(rows.iter().map(|row| format!("INSERT INTO {table} VALUES ({row})")));
    }

    statements.extend(column(&db, "SELECT sql FROM sqlite_schema WHERE type != 'table' AND sql IS NOT NULL"));
    statements.push("COMMIT".into());
    statements.iter().map(|statement| format!("{statement};\n")).collect()
}

fn column(db: &Connection, query: &str) -> Vec<String> {
    let mut statement = db.prepare(query).unwrap();
    statement.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
}
