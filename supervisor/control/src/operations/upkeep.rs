//! The rounds that every control plane makes. Each step is safe to run on several at once.

use std::sync::Arc;
use std::time::Duration;

use mayfly_fleet::protocol::calls::Task;
use mayfly_types::Result;

use crate::db::connection::{begin, commit};
use crate::db::{attempts, directory, events, hosts, orders, saved, things, usage};
use crate::members::saved::{delete_garbage, release};
use crate::operations::{homes, moves, volumes};
use crate::state::control::Control;

/// How soon a revoked key loses what it has open here.
const CATCH_UP_INTERVAL: Duration = Duration::from_secs(1);
const MOVE_INTERVAL: Duration = Duration::from_secs(2);
/// This is as long as a host remembers a reply.
const ATTEMPT_LIFE: Duration = Duration::from_secs(24 * 3600);
/// How long the bucket keeps chunks of built-in templates that nothing needs.
const BUILT_IN_LIFE: Duration = Duration::from_secs(7 * 24 * 3600);

pub async fn run(control: Arc<Control>) {
    let tidy_interval = Duration::from_secs(control.config.reconcile_seconds);
    tokio::join!(
        repeat("follow the definitions", CATCH_UP_INTERVAL, || control.catch_up()),
        repeat("empty the hosts that are drained or lost", MOVE_INTERVAL, || empty_hosts(&control)),
        repeat("delete old records", tidy_interval, || expire(&control)),
        repeat("tidy the bucket", tidy_interval, || tidy_bucket(&control)),
    );
}

/// A failure that goes on is logged once.
async fn repeat<F: Future<Output = Result<()>>>(what: &str, interval: Duration, work: impl Fn() -> F) {
    let mut last = Ok(());
    loop {
        let outcome = work().await;
        if let Err(error) = &outcome
            && outcome != last
        {
            tracing::warn!("cannot {what}: {error}");
        }
        last = outcome;
        tokio::time::sleep(interval).await;
    }
}

async fn empty_hosts(control: &Control) -> Result<()> {
    homes::follow_homes(control).await?;
    hibernate_for_drains(control).await?;
    volumes::follow_drains(control).await?;
    let stranded = directory::stranded(&control.db().await?).await?;
    for thing in &stranded {
        moves::move_away(control, thing).await?;
    }
    Ok(())
}

/// Has drained hosts hibernate their persistent sandboxes, unless those would have nowhere to go.
async fn hibernate_for_drains(control: &Control) -> Result<()> {
    let mut connection = control.db().await?;
    let members = hosts::members(&connection).await?;
    if !members.iter().any(|host| host.is_open) {
        return Ok(());
    }
    for host in members.iter().filter(|host| host.is_draining && host.is_reachable) {
        let db = begin(&mut connection).await?;
        for id in things::begin_drain_of(&db, &host.id).await? {
            orders::give(&db, &host.id, &id, &Task::Hibernate).await?;
        }
        commit(db).await?;
    }
    Ok(())
}

async fn expire(control: &Control) -> Result<()> {
    let config = &control.config;
    let days_ago = |days: f64| control.now() - Duration::from_secs_f64(days * 24.0 * 3600.0);
    let db = control.db().await?;
    attempts::expire(&db, control.now() - ATTEMPT_LIFE).await?;
    while things::expire(&db, days_ago(config.keep_receipts_days)).await? {}
    while events::expire(&db, days_ago(config.keep_events_days)).await? {}
    while usage::expire(&db, days_ago(config.keep_usage_days)).await? {}
    Ok(())
}

pub async fn tidy_bucket(control: &Control) -> Result<()> {
    let left = saved::left_by_lost_hosts(&control.db().await?).await?;
    for item in left {
        release(control, &item.host, &item.item).await?;
    }

    let mut connection = control.db().await?;
    let db = begin(&mut connection).await?;
    saved::release_built_in(&db, control.now() - BUILT_IN_LIFE).await?;
    commit(db).await?;
    drop(connection);
    delete_garbage(control, None).await.map(drop)
}
