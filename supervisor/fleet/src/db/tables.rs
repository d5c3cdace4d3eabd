//! The tables of which every host has a copy, and whose rows the control planes keep.

use mayfly_ledger::{Connection, Result, rows};

pub struct Table {
    pub name: &'static str,
    pub key: &'static [&'static str],
    /// The columns that no two rows may share, apart from the key.
    pub unique: &'static [&'static str],
    /// The columns that each host has its own value in.
    pub local: &'static [&'static str],
    /// SQL for the owner of the key that a row's secrets are sealed under.
    pub secrets_of: Option<&'static str>,
}

const fn plain(name: &'static str, key: &'static [&'static str]) -> Table {
    Table { name, key, unique: &[], local: &[], secrets_of: None }
}

/// A table whose rows have an id, a name within their organization, and secrets.
const fn named(name: &'static str) -> Table {
    Table { unique: &["org", "name"], secrets_of: Some("id"), ..plain(name, &["id"]) }
}

/// A table comes after those that it refers to.
pub const TABLES: [Table; 14] = [
    Table { unique: &["name"], local: &["events"], ..plain("orgs", &["id"]) },
    Table { unique: &["org", "name"], ..plain("people", &["id"]) },
    plain("keys", &["id"]),
    plain("oauth_grants", &["id"]),
    plain("shares", &["thing", "person"]),
    Table { secrets_of: Some("'identity provider'"), ..plain("identity_provider", &[]) },
    Table { unique: &["org", "person"], ..plain("identities", &["issuer", "subject", "org"]) },
    plain("trust_rules", &["org", "name"]),
    named("connections"),
    named("secrets"),
    named("repositories"),
    Table { secrets_of: Some("'model:' || name"), ..plain("models", &["name"]) },
    Table { secrets_of: Some("'workflow:' || org || ':' || name"), ..plain("workflows", &["org", "name"]) },
    named("schedules"),
];

impl Table {
    pub fn called(name: &str) -> Option<&'static Self> {
        TABLES.iter().find(|table| table.name == name)
    }

    /// Gives the condition that selects the row whose key is the JSON array in the parameter `?1`.
    pub fn has_key(&self) -> String {
        let each = self.key.iter().enumerate().map(|(place, column)| format!(" AND {column} = ?1 ->> {place}"));
        format!("?1 IS NOT NULL{}", each.collect::<String>())
    }
}

/// Gives SQL for a JSON array of these columns. `row` is `NEW.` or `OLD.` in a trigger, and otherwise empty.
pub fn array_of(row: &str, columns: &[&str]) -> String {
    let each: Vec<_> = columns.iter().map(|column| format!("{row}{column}")).collect();
    format!("json_array({})", each.join(", "))
}

pub(super) fn shared_columns(db: &Connection, table: &Table) -> Result<Vec<String>> {
    let mut columns: Vec<String> = rows(db, "SELECT name FROM pragma_table_info(?)", [table.name], |row| row.get(0))?;
    columns.retain(|column| !table.local.contains(&column.as_str()));
    Ok(columns)
}
