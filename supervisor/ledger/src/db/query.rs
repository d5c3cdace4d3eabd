//! Running one statement, from the connection's cache of prepared ones.

use rusqlite::{Connection, Params, Row};

use crate::error::Result;

/// Runs a query, and gives every row as `read` converts it.
pub fn rows<T>(
    db: &Connection,
    sql: &str,
    parameters: impl Params,
    read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
) -> Result<Vec<T>> {
    let mut statement = db.prepare_cached(sql)?;
    let found = statement.query_map(parameters, read)?;
    Ok(found.collect::<Result<_, _>>()?)
}

/// Runs a statement, and tells whether it changed a row.
pub fn change(db: &Connection, sql: &str, parameters: impl Params) -> Result<bool> {
    let changed = db.prepare_cached(sql)?.execute(parameters)?;
    Ok(changed > 0)
}
