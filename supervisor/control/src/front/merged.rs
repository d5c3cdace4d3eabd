//! The lists that are made of those of several hosts. A list is refused while a host that has part of it is away.

use std::collections::HashSet;

use axum::Json;
use axum::body::Body;
use axum::http::Method;
use axum::response::{IntoResponse, Response};
use futures_util::future::try_join_all;
use jiff::Timestamp;
use mayfly_e2b::Page;
use mayfly_fleet::protocol::changes::Kind;
use mayfly_tenancy::Caller;
use mayfly_types::{Code, Error, OrgId, Removal, Result, limits, wire_name};
use serde_json::Value;

use crate::db::{directory, hosts, orders};
use crate::front::head::{Head, amend};
use crate::front::route::Merged;
use crate::model::host::Host;
use crate::operations::moves;
use crate::state::control::Control;

/// How the items of a list are ordered.
enum Order {
    ByName,
    OldestFirst(&'static str),
    NewestFirst(&'static str),
    AsTheyCome,
}

impl Merged {
    /// Gives the kind of thing that a host must have in order to be asked. `None` is any.
    fn kind(self) -> Option<Kind> {
        match self {
            Self::Volumes | Self::E2bVolumes => Some(Kind::Volume),
            Self::Databases => Some(Kind::Database),
            Self::Builds => Some(Kind::Build),
            Self::Runs => Some(Kind::Run),
            Self::Files => Some(Kind::File),
            Self::E2bSandboxes => Some(Kind::Sandbox),
            Self::Kept | Self::Owned => None,
        }
    }

    fn order(self) -> Order {
        match self {
            Self::Volumes | Self::E2bVolumes => Order::ByName,
            Self::Databases | Self::Kept => Order::OldestFirst("created_at"),
            Self::Runs | Self::Files => Order::NewestFirst("created_at"),
            Self::Builds => Order::NewestFirst("started_at"),
            Self::Owned | Self::E2bSandboxes => Order::AsTheyCome,
        }
    }
}

/// What several hosts have answered.
enum Gathered {
    Items {
        items: Vec<Value>,
        has_more: bool,
    },
    /// One of them has refused, and this is its reply.
    Refusal(Response),
}

async fn hosts_to_ask(head: &Head<'_>, caller: &Caller, merged: Merged) -> Result<Vec<Host>> {
    let control = head.control;
    let mut org = Some(caller.org.id.clone());
    if merged.kind().is_none() {
        org = match head.parameter("org") {
            Some(all) if all == "*" => None,
            named => Some(control.replica.tenancy.org_for(caller, named).await?.id),
        };
    }
    hosts::having(&control.db().await?, org.as_ref(), merged.kind().map(|kind| wire_name(&kind)).as_deref()).await
}

async fn gather(head: &Head<'_>, hosts: &[Host]) -> Result<Gathered> {
    let responses = try_join_all(Vec::from_iter(hosts.iter().map(|host| head.send(host, Body::empty())))).await?;
    let mut items = Vec::new();
    let mut has_more = false;
    for (host, response) in hosts.iter().zip(responses) {
        if !response.status().is_success() {
            return Ok(Gathered::Refusal(response));
        }
        has_more |= response.headers().contains_key("x-next-token");
        items.extend(head.control.peer(host)?.read_json::<Vec<Value>>(response).await?);
    }
    Ok(Gathered::Items { items, has_more })
}

/// Adds the hosts that still keep a volume which has not arrived on its new one. Waits for any move that no host can list.
async fn allow_for_moving_volumes(control: &Control, org: &OrgId, hosts: &mut Vec<Host>) -> Result<()> {
    let mut keepers = hosts::keeping_volumes(&control.db().await?, org).await?;
    for host in hosts.iter() {
        let unlisted = orders::about_unlisted_volumes(&control.db().await?, &host.id, org).await?;
        moves::settle(control, host, unlisted).await?;
        keepers.retain(|keeper| keeper.id != host.id);
    }
    hosts.extend(keepers);
    Ok(())
}

pub async fn list(head: &Head<'_>, caller: &Caller, merged: Merged) -> Result<Response> {
    let mut hosts = hosts_to_ask(head, caller, merged).await?;
    if matches!(merged, Merged::Volumes | Merged::E2bVolumes) {
        allow_for_moving_volumes(head.control, &caller.org.id, &mut hosts).await?;
    }
    match &hosts[..] {
        [] => return head.send_to_eldest(None, Body::empty()).await,
        [only] => return head.send(only, Body::empty()).await,
        _ if merged == Merged::E2bSandboxes => return e2b_sandboxes(head, &hosts).await,
        _ => {}
    }

    // Only the host that has the last item of the page before knows where that ends, so the page is cut here.
    let after = head.parameter("after").filter(|_| matches!(merged, Merged::Databases | Merged::Runs));
    let asked = if after.is_some() { &without_paging(head)? } else { head };
    let mut items = match gather(asked, &hosts).await? {
        Gathered::Items { items, .. } => items,
        Gathered::Refusal(response) => return Ok(response),
    };
    sort(&mut items, merged.order());
    if let Some(after) = after {
        let last = items.iter().position(|item| item["id"] == after || item["name"] == after);
        items.drain(
            ..=last.ok_or_else(|| Code::NotFound.with(format!("`after` names nothing in the list: {after:.128}")))?,
        );
    }
    items.truncate(limits::page(limit(head)?)?);
    Ok(Json(items).into_response())
}

fn limit(head: &Head<'_>) -> Result<Option<u64>> {
    head.parameter("limit")
        .map(|text| text.parse())
        .transpose()
        .map_err(|_| Error::invalid("`limit` must be a whole number"))
}

fn without_paging<'a>(head: &Head<'a>) -> Result<Head<'a>> {
    let pairs = url::form_urlencoded::parse(head.parts.uri.query().unwrap_or_default().as_bytes());
    let kept = pairs.filter(|(name, _)| name != "after" && name != "limit");
    let query = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(kept).finish();
    head.with_target(Method::GET, &format!("{}?{query}", head.parts.uri.path()))
}

fn sort(items: &mut Vec<Value>, order: Order) {
    let time = |item: &Value, field: &str| item[field].as_str().and_then(|text| text.parse::<Timestamp>().ok());
    match order {
        Order::ByName => {
            items.sort_by_cached_key(|item| item["name"].as_str().map(str::to_owned));
            // A volume is on two hosts at the end of its move.
            items.dedup_by(|one, other| one["name"] == other["name"] && one["created_at"] == other["created_at"]);
        }
        Order::OldestFirst(field) => items.sort_by_cached_key(|item| time(item, field)),
        Order::NewestFirst(field) => items.sort_by_cached_key(|item| std::cmp::Reverse(time(item, field))),
        // Every host tells of the definitions, and of its copies.
        Order::AsTheyCome => {
            let mut seen = HashSet::new();
            items.retain(|item| seen.insert(item.to_string()));
        }
    }
}

/// Each host has cut a page at the same token, and the first page of all their items is the fleet's.
async fn e2b_sandboxes(head: &Head<'_>, hosts: &[Host]) -> Result<Response> {
    let (mut items, has_more) = match gather(head, hosts).await? {
        Gathered::Items { items, has_more } => (items, has_more),
        Gathered::Refusal(response) => return Ok(response),
    };
    let id_of = |item: &Value| item["sandboxID"].as_str().unwrap_or_default().to_owned();
    let ids = Vec::from_iter(items.iter().map(id_of));
    let created =
        directory::creation_times(&head.control.db().await?, &Vec::from_iter(ids.iter().map(String::as_str))).await?;
    let cursor =
        |item: &Value| mayfly_e2b::cursor(created.get(&id_of(item)).copied().unwrap_or_default(), &id_of(item));

    // The first version of the list has no pages.
    let limit = if head.parts.uri.path().starts_with("/v2/") { limit(head)? } else { Some(*limits::PAGE.end()) };
    let page = Page { token: None, limit, is_descending: head.parameter("order").as_deref() != Some("asc") };
    let next = page.cut(&mut items, cursor)?.or(items.last().filter(|_| has_more).map(cursor));
    Ok(mayfly_e2b::page(items, next).into_response())
}

/// Removes a person, and lists what they leave on every host that can be reached.
pub async fn remove_person(head: &Head<'_>, caller: &Caller, body: Body) -> Result<Response> {
    let response = head.send_to_eldest(None, body).await?;
    let uri = &head.parts.uri;
    let owned = head.with_target(Method::GET, &format!("{}/owned?{}", uri.path(), uri.query().unwrap_or_default()))?;
    let add_from_all_hosts = async |removal: &mut Removal| {
        head.control.catch_up().await?;
        // People who remove themselves can ask for nothing more.
        if caller.person.as_ref().is_some_and(|person| person.id == removal.person.id) {
            return Ok(());
        }
        for host in hosts_to_ask(&owned, caller, Merged::Owned).await? {
            if host.is_reachable {
                let mut more: Vec<mayfly_types::Owned> = owned.ask(&host).await?;
                more.retain(|thing| !removal.left.contains(thing));
                removal.left.extend(more);
            }
        }
        Ok(())
    };
    amend(response, add_from_all_hosts).await
}
