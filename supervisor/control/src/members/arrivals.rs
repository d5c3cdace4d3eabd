//! Ends the move of a volume. Its old host keeps it, frozen, until the new one has it, and gets it back if that fails.

use mayfly_fleet::protocol::calls::Task;
use mayfly_types::Result;

use crate::db::connection::Transaction;
use crate::db::{hosts, orders, things};

/// Has the old host remove a volume that has arrived. Nothing else has a host that keeps it.
pub async fn confirm(db: &Transaction<'_>, subject: &str) -> Result<()> {
    things::lock(db, &[subject]).await?;
    let Some(keeper) = orders::keeper_of(db, subject).await? else { return Ok(()) };
    orders::give(db, &keeper, subject, &Task::Forget).await
}

/// Gives a volume that has not arrived on `host` back to the member that keeps it, and tells whether it did.
pub async fn hand_back(db: &Transaction<'_>, host: &str, subject: &str) -> Result<bool> {
    things::lock(db, &[subject]).await?;
    let Some(keeper) = orders::keeper_of(db, subject).await? else { return Ok(false) };
    let is_member = hosts::by_id(db, &keeper).await?.is_some_and(|keeper| !keeper.is_lost);
    let is_on_its_way = orders::is_waiting(db, host, subject, "adopt").await?;
    if !is_member || !is_on_its_way || !things::hand_back(db, subject, host, &keeper).await? {
        return Ok(false);
    }
    orders::withdraw(db, &keeper, subject).await?;
    orders::give(db, host, subject, &Task::Forget).await?;
    Ok(true)
}
