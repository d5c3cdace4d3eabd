//! Events, usage and credits, which all hosts have sent to PostgreSQL.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use jiff::Timestamp;
use mayfly_api::reply::json_array;
use mayfly_api::{sse, usage_reply};
use mayfly_sandbox::{Grouping, Selection, check_group_count, check_starts, owner_for, parse_grouping};
use mayfly_tenancy::{Caller, Need};
use mayfly_types::{
    AddCredits, Credits, CreditsOf, Event, EventFilter, LatestEventFilter, Me, NamedEvent, OrgId, PostingFilter,
    Result, Usage, UsageFilter, UsagePeriod, UsageReport, UsageReportFilter, UsageRow, limits,
};

use crate::db::connection::{Db, Postgres, begin, commit};
use crate::db::{credits, events, replica, usage};
use crate::front::head::{Head, amend};
use crate::front::route::Report;
use crate::state::control::Control;

const FOLLOW_INTERVAL: Duration = Duration::from_millis(250);
const TRANSACTIONS_PER_READ: u64 = 200;

pub async fn report(head: &Head<'_>, caller: &Caller, report: Report) -> Result<Response> {
    let control = head.control;
    caller.require(match report {
        Report::Me => Need::Look,
        Report::Usage | Report::UsageByPeriod | Report::Credits => Need::Review,
        Report::Events | Report::LatestEvents | Report::Postings => Need::Oversee,
    })?;
    match report {
        Report::Me => {
            let Caller { key, org, .. } = caller.clone();
            Ok(Json(Me { owner: caller.name(), is_developer: caller.is_developer(), key, org }).into_response())
        }
        Report::Events => list_events(head, caller, head.query()?).await,
        Report::LatestEvents => latest_events(control, caller, head.query()?).await,
        Report::Usage => sum_usage(head, caller, head.query()?).await,
        Report::UsageByPeriod => usage_by_period(control, caller, head.query()?).await,
        Report::Credits => {
            let CreditsOf { org } = head.query()?;
            let org = org_for(control, caller, org).await?;
            Ok(Json(credits::balance(&control.db().await?, &org).await?).into_response())
        }
        Report::Postings => postings(control, caller, head.query()?).await,
    }
}

async fn org_for(control: &Control, caller: &Caller, named: Option<String>) -> Result<OrgId> {
    Ok(control.replica.tenancy.org_for(caller, named).await?.id)
}

fn event_stream(
    postgres: Postgres,
    org: OrgId,
    mut after: u64,
    filter: EventFilter,
) -> impl Stream<Item = Result<Event>> {
    async_stream::try_stream! {
        loop {
            let read = async { events::page(&postgres.connection().await?, &org, after).await };
            let page = match read.await {
                // A follower waits for PostgreSQL to be back.
                Err(error) if filter.follow && error.code == mayfly_types::Code::NotReady => Vec::new(),
                page => page?,
            };
            match page.last() {
                Some(last) => after = last.id,
                None if filter.follow => tokio::time::sleep(FOLLOW_INTERVAL).await,
                None => break,
            }
            for event in page {
                if filter.subject.as_ref().is_none_or(|subject| *subject == event.subject) {
                    yield event;
                }
            }
        }
    }
}

async fn list_events(head: &Head<'_>, caller: &Caller, filter: EventFilter) -> Result<Response> {
    let control = head.control;
    let org = org_for(control, caller, filter.org.clone()).await?;
    let after = sse::resumed(&head.parts.headers)?.or(filter.after).unwrap_or(0);
    let limit = limits::page(filter.limit)?;
    let follows = filter.follow;
    let events = event_stream(control.postgres.clone(), org, after, filter);
    if !follows {
        return Ok(json_array(events.take(limit)));
    }
    let key_ended = stream::once(control.replica.tenancy.key_ended(&caller.key)).map(Err);
    let events = stream::select(key_ended, events).take(limit);
    Ok(sse::respond(events.map(|event| event.and_then(|event| sse::numbered_event(event.id, "event", &event)))))
}

async fn latest_events(control: &Control, caller: &Caller, filter: LatestEventFilter) -> Result<Response> {
    let org = org_for(control, caller, filter.org.clone()).await?;
    let limit = mayfly_tenancy::events::latest_limit(&filter)?;
    let text = filter.search.unwrap_or_default();

    let of_org = org.clone();
    let names = control.replica.ledger.read(move |db| replica::actors(db, &of_org)).await?;
    let actors = names.iter().filter(|(_, name)| name.contains(&text)).map(|(key, _)| key.clone()).collect();
    let search = events::Search { text, actors, before: filter.before.unwrap_or(u64::MAX), limit };
    let found = events::latest(&control.db().await?, &org, &search).await?;
    let name = |event: Event| NamedEvent {
        actor_name: event.actor.as_ref().and_then(|key| names.get(key.as_str())).cloned(),
        event,
    };
    Ok(Json(Vec::from_iter(found.into_iter().map(name))).into_response())
}

/// Gives the organization whose usage is asked for, or `None` for all of them.
async fn org_of_usage(control: &Control, caller: &Caller, named: Option<String>) -> Result<Option<OrgId>> {
    if named.as_deref() == Some("*") {
        return caller.require(Need::Operate).map(|()| None);
    }
    org_for(control, caller, named).await.map(Some)
}

async fn groups(control: &Control, db: &impl Db, selection: &Selection, grouping: &Grouping) -> Result<Vec<UsageRow>> {
    let mut groups = usage::by_group(db, selection, grouping).await?;
    check_group_count(&groups)?;
    if matches!(grouping, Grouping::Key | Grouping::Org) {
        let ids = Vec::from_iter(groups.iter().filter_map(|row| row.group.clone()));
        let mut names = control.replica.ledger.read(move |db| replica::names(db, &ids)).await?;
        for row in &mut groups {
            row.name = row.group.as_ref().and_then(|id| names.remove(id));
        }
    }
    Ok(groups)
}

async fn sum_usage(head: &Head<'_>, caller: &Caller, filter: UsageFilter) -> Result<Response> {
    let control = head.control;
    let grouping = parse_grouping(filter.group_by.as_deref())?;
    let selection = Selection {
        org: org_of_usage(control, caller, filter.org).await?,
        owner: owner_for(caller, filter.owner)?,
        since: filter.since.unwrap_or(Timestamp::MIN),
        until: filter.until.unwrap_or(Timestamp::MAX),
    };
    let rows = groups(control, &control.db().await?, &selection, &grouping).await?;
    Ok(usage_reply(rows, filter.format, &head.parts.headers))
}

async fn usage_by_period(control: &Control, caller: &Caller, filter: UsageReportFilter) -> Result<Response> {
    let grouping = parse_grouping(filter.group_by.as_deref())?;
    let whole = Selection {
        org: org_of_usage(control, caller, filter.org).await?,
        owner: owner_for(caller, filter.owner)?,
        since: check_starts(&filter.start)?,
        until: Timestamp::MAX,
    };

    let mut connection = control.db().await?;
    let db = begin(&mut connection).await?;
    usage::read_at_one_instant(&db).await?;
    let mut report = UsageReport {
        as_of: control.now(),
        periods: Vec::new(),
        groups: groups(control, &db, &whole, &grouping).await?,
    };
    for (index, &start) in filter.start.iter().enumerate() {
        let until = filter.start.get(index + 1).copied().unwrap_or(Timestamp::MAX);
        let orgs = usage::by_group(&db, &Selection { since: start, until, ..whole.clone() }, &Grouping::Org).await?;
        report
            .periods
            .push(UsagePeriod { start, usage: orgs.into_iter().fold(Usage::default(), |sum, row| sum + row.usage) });
    }
    commit(db).await?;
    Ok(Json(report).into_response())
}

async fn postings(control: &Control, caller: &Caller, filter: PostingFilter) -> Result<Response> {
    let org = org_for(control, caller, filter.org).await?;
    let mut after = filter.after.unwrap_or(0);
    // Transactions are numbered without gaps.
    let end = after.saturating_add(limits::page(filter.limit)? as u64);
    let postgres = control.postgres.clone();
    Ok(json_array(async_stream::try_stream! {
        loop {
            let count = TRANSACTIONS_PER_READ.min(end - after);
            let batch = credits::postings(&postgres.connection().await?, &org, after, count).await?;
            if batch.is_empty() {
                break;
            }
            after += count;
            for posting in batch {
                yield posting;
            }
        }
    }))
}

/// A host records the grant, and sends it here with its outbox. The reply has the fleet's balance.
pub async fn add_credits(head: &Head<'_>, caller: &Caller, body: Body) -> Result<Response> {
    let control = head.control;
    caller.require(Need::Operate)?;
    let body = mayfly_body::whole(body, limits::JSON_BODY_BYTES).await?;
    let AddCredits { org, .. } = mayfly_body::parse_json(&body)?;
    let org = org_for(control, caller, org).await?;
    let read_balance = async |balance: &mut Credits| {
        *balance = credits::balance(&control.db().await?, &org).await?;
        Ok(())
    };
    amend(head.send_to_eldest(Some(caller), body.into()).await?, read_balance).await
}
