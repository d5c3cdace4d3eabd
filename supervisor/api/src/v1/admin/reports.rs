//! Who spent what, and who did what.

use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use mayfly_tenancy::Need;
use mayfly_types::{
    Error, Event, EventFilter, Format, LatestEventFilter, NamedEvent, OrgId, Usage, UsageFilter, UsageReport,
    UsageReportFilter, UsageRow, limits,
};

use crate::http::auth::{Oversee, Review, Scope};
use crate::http::extract::Query;
use crate::http::reply::{self, Result};
use crate::http::sse;

/// A spreadsheet would run a cell that begins like a formula.
fn as_text(cell: &str) -> String {
    let is_risky = cell.trim_start().starts_with(['=', '+', '-', '@']) || cell.starts_with(['\t', '\r']);
    format!("{}{cell}", if is_risky { "'" } else { "" })
}

fn csv(rows: &[UsageRow]) -> std::result::Result<Vec<u8>, Box<dyn std::error::Error>> {
    let mut table = csv::Writer::from_writer(Vec::new());
    table.write_record(["group"].into_iter().chain(Usage::default().figures().map(|(name, _)| name)))?;
    for UsageRow { group, usage, .. } in rows {
        let group = as_text(group.as_deref().unwrap_or_default());
        table.write_record([group].into_iter().chain(usage.figures().map(|(_, figure)| figure.to_string())))?;
    }
    Ok(table.into_inner()?)
}

/// Gives the organization whose usage is asked for, or `None` for all of them.
async fn org_of_usage(scope: &Scope<Review>, named: Option<String>) -> Result<Option<OrgId>> {
    if named.as_deref() == Some("*") {
        scope.caller.require(Need::Operate)?;
        return Ok(None);
    }
    Ok(Some(scope.tenancy.org_for(&scope.caller, named).await?.id))
}

/// Sum usage and its cost, dearest first.
#[utoipa::path(get, path = "/v1/usage", params(UsageFilter),
    responses((status = 200, description = "A row for each group", content((Vec<UsageRow> = "application/json"), ("text/csv")))))]
pub async fn usage(scope: Scope<Review>, headers: HeaderMap, Query(filter): Query<UsageFilter>) -> Result<Response> {
    let org = org_of_usage(&scope, filter.org.clone()).await?;
    let format = filter.format;
    let rows = scope.host.reports.usage(&scope.caller, org, filter).await?;
    Ok(usage_reply(rows, format, &headers))
}

/// Gives usage in the format that the request names, or else in the one that it accepts.
pub fn usage_reply(rows: Vec<UsageRow>, format: Option<Format>, headers: &HeaderMap) -> Response {
    let accepts_csv = headers.get("accept").is_some_and(|accept| accept.as_bytes().starts_with(b"text/csv"));
    if format.map_or(accepts_csv, |format| format == Format::Csv) {
        return reply::streamed("text/csv; charset=utf-8", stream::iter([csv(&rows).map_err(Error::internal)]));
    }
    axum::Json(rows).into_response()
}

/// Sum usage by period and by group, as of one time.
#[utoipa::path(get, path = "/v1/usage/report", params(UsageReportFilter),
    responses((status = 200, description = "The sums", body = UsageReport)))]
pub async fn usage_report(
    scope: Scope<Review>,
    Query(filter): Query<UsageReportFilter>,
) -> Result<axum::Json<UsageReport>> {
    let org = org_of_usage(&scope, filter.org.clone()).await?;
    Ok(axum::Json(scope.host.reports.usage_report(&scope.caller, org, filter).await?))
}

/// Read one page of the event log backwards, with the name of whoever acted.
#[utoipa::path(get, path = "/v1/events/latest", params(LatestEventFilter),
    responses((status = 200, description = "Newest first", body = Vec<NamedEvent>)))]
pub async fn latest_events(
    scope: Scope<Oversee>,
    Query(filter): Query<LatestEventFilter>,
) -> Result<axum::Json<Vec<NamedEvent>>> {
    Ok(axum::Json(scope.tenancy.latest_events(&scope.caller, filter).await?))
}

/// Read the event log, or follow it. `Last-Event-ID` resumes a stream.
#[utoipa::path(get, path = "/v1/events", params(EventFilter),
    responses((status = 200, description = "Oldest first", content((Vec<Event> = "application/json"), ("text/event-stream")))))]
pub async fn events(scope: Scope<Oversee>, headers: HeaderMap, Query(filter): Query<EventFilter>) -> Result<Response> {
    let Scope { tenancy, caller, .. } = scope;
    let resumed = sse::resumed(&headers)?;
    let org = tenancy.org_for(&caller, filter.org).await?.id;
    let after = resumed.or(filter.after).unwrap_or(0);
    let limit = limits::page(filter.limit)?;
    if !filter.follow {
        return Ok(reply::json_array(tenancy.events(org, after, filter.subject).take(limit)));
    }
    let events = tenancy.follow_events(&caller, org, after, filter.subject)?.take(limit);
    Ok(sse::respond(events.map(|event| event.and_then(|event| sse::numbered_event(event.id, "event", &event)))))
}
