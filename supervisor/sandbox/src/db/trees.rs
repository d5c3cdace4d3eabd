//! The table `unanswered_trees`: sets of forks that are being made, and whose caller has had no answer yet.

use std::collections::HashSet;

use mayfly_ledger::{Connection, Result, change, rows};

pub fn begin(db: &Connection, tree_id: &str) -> Result<()> {
    change(db, "INSERT INTO unanswered_trees VALUES (?)", [tree_id])?;
    Ok(())
}

pub fn mark_answered(db: &Connection, tree_id: &str) -> Result<()> {
    change(db, "DELETE FROM unanswered_trees WHERE id = ?", [tree_id])?;
    Ok(())
}

/// Gives the trees that a crash kept from being answered. Those with no sandbox left are forgotten.
pub fn unanswered(db: &Connection) -> Result<HashSet<String>> {
    let forget = "DELETE FROM unanswered_trees WHERE NOT EXISTS (SELECT 1 FROM sandboxes
                  WHERE confirmed_at IS NULL AND record ->> '$.sandbox.tree_id' = unanswered_trees.id)";
    change(db, forget, [])?;

    let ids = rows(db, "SELECT id FROM unanswered_trees", [], |row| row.get(0))?;
    Ok(ids.into_iter().collect())
}
