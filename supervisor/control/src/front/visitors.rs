//! Sends on the requests that have no API key: previews, envd, signed URLs, webhooks and sign-ins. The host checks them.

use axum::body::Body;
use axum::http::{HeaderMap, HeaderValue, Method, header};
use axum::response::Response;
use futures_util::future::join_all;
use mayfly_fleet::protocol::calls::FindSigned;
use mayfly_fleet::protocol::changes::Kind;
use mayfly_preview::Target;
use mayfly_tenancy::Caller;
use mayfly_types::{Code, Error, Result};

use crate::db::directory::{self, Located};
use crate::db::{hosts, replica};
use crate::front::head::Head;
use crate::front::{finding, sandboxes};
use crate::model::host::Host;
use crate::operations::{homes, moves};
use crate::state::control::Control;

/// Names the host on which a sign-in for a private preview has begun, since only that host knows the sandbox.
const SIGN_IN_COOKIE: &str = "mayfly_sign_in_host=";

async fn sandbox_of(control: &Control, target: &Target) -> Result<Option<Located>> {
    let Some((name, org)) = target.name_and_org() else {
        return directory::by_id(&control.db().await?, target.sandbox.as_str()).await;
    };
    let org = org.map(str::to_owned);
    let find_org = move |db: &_| match org {
        Some(name) => mayfly_tenancy::find_org(db, &name),
        None => mayfly_tenancy::operator_org(db),
    };
    let Some(org) = control.replica.ledger.read(find_org).await? else { return Ok(None) };
    Ok(directory::named(&control.db().await?, &org.id, Kind::Sandbox, name).await?.pop())
}

/// Sends a request to the host of a sandbox. If there is no such sandbox, any host says so in the usual way.
async fn to_sandbox(head: &Head<'_>, found: Option<Located>, body: Body) -> Result<Response> {
    let Some(thing) = found.filter(|thing| thing.kind == Kind::Sandbox && !thing.has_ended) else {
        return head.send_to_eldest(None, body).await;
    };
    let thing = moves::reach(head.control, thing).await?;
    let response = head.send(&sandboxes::host_of(head.control, &thing).await?, body).await?;
    if !response.status().is_client_error() {
        mayfly_tenancy::client::admit_visitor(&thing.org)?;
    }
    Ok(response)
}

pub async fn preview(head: &Head<'_>, target: &Target, body: Body) -> Result<Response> {
    to_sandbox(head, sandbox_of(head.control, target).await?, body).await
}

pub async fn envd(head: &Head<'_>, sandbox: &str, body: Body) -> Result<Response> {
    let found = directory::by_id(&head.control.db().await?, sandbox).await?;
    to_sandbox(head, found, body).await
}

/// A signed URL may name no sandbox, so each host is asked whether it is one of its own.
pub async fn signed_file(head: &Head<'_>, body: Body) -> Result<Response> {
    let control = head.control;
    if head.parameter("signature").is_none() {
        return head.send_to_eldest(None, body).await;
    }
    let call = FindSigned { is_read: head.parts.method == Method::GET, uri: head.parts.uri.to_string() };
    let hosts = hosts::serving(&control.db().await?).await?;
    let answers = join_all(Vec::from_iter(hosts.iter().map(|host| find_signed(control, host, &call)))).await;

    if let Some(place) = answers.iter().position(|answer| *answer == Ok(true)) {
        return head.send(&hosts[place], body).await;
    }
    answers.into_iter().try_for_each(|answer| answer.map(drop))?;
    head.send_to_eldest(None, body).await
}

async fn find_signed(control: &Control, host: &Host, call: &FindSigned) -> Result<bool> {
    Ok(control.peer(host)?.call(call).await?.is_some())
}

/// Gives the caller that a token of E2B's API names. It is not yet known that the token is good.
async fn named_by(control: &Control, token: Option<&str>) -> Result<Option<Caller>> {
    let Some((key, _)) = token.and_then(|token| token.split_once('.')) else { return Ok(None) };
    match control.replica.tenancy.check_other_key(key.to_owned().into()).await {
        Err(error) if error.code == Code::Unauthorized => Ok(None),
        checked => checked.map(Some),
    }
}

pub async fn volume_content(head: &Head<'_>, name: &str, body: Body) -> Result<Response> {
    let token = head.header("authorization").and_then(|value| value.strip_prefix("Bearer "));
    if let Some(caller) = named_by(head.control, token).await?
        && let Some(volume) = finding::find(head.control, &caller, Kind::Volume, name).await?
        && let Some(host) = moves::reach(head.control, volume).await?.host
    {
        return head.send(&host, body).await;
    }
    head.send_to_eldest(None, body).await
}

pub async fn e2b_upload(head: &Head<'_>, body: Body) -> Result<Response> {
    match named_by(head.control, head.parameter("token").as_deref()).await? {
        Some(caller) => head.send(&homes::home(head.control, &caller.org.id).await?, body).await,
        None => head.send_to_eldest(None, body).await,
    }
}

pub async fn hook(head: &Head<'_>, repository: &str, body: Body) -> Result<Response> {
    let id = repository.to_owned();
    match head.control.replica.ledger.read(move |db| replica::org_of_repository(db, &id)).await? {
        Some(org) => head.send(&homes::home_with_templates(head.control, &org).await?, body).await,
        None => head.send_to_eldest(None, body).await,
    }
}

/// Gives the host that a step of a sign-in must go to, unless any will do.
async fn host_for_sign_in(head: &Head<'_>, step: &str) -> Result<Option<Host>> {
    let control = head.control;
    if step == "preview" {
        let name = head.parameter("host").and_then(|name| HeaderValue::try_from(name).ok());
        let headers = HeaderMap::from_iter(name.map(|name| (header::HOST, name)));
        let Some(target) = control.previews.target(&headers) else { return Ok(None) };
        return Ok(sandbox_of(control, &target).await?.and_then(|sandbox| sandbox.host));
    }
    let mut cookies = head.header("cookie").into_iter().flat_map(|all| all.split("; "));
    match cookies
        .find_map(|cookie| cookie.strip_prefix(SIGN_IN_COOKIE))
        .filter(|_| ["callback", "confirm"].contains(&step))
    {
        Some(id) => hosts::by_id(&control.db().await?, id).await,
        None => Ok(None),
    }
}

pub async fn sign_in(head: &Head<'_>, step: &str, body: Body) -> Result<Response> {
    let host = host_for_sign_in(head, step).await?;
    let mut response = match &host {
        Some(host) => head.send(host, body).await?,
        None => head.send_to_eldest(None, body).await?,
    };

    let has_cookie = head.header("cookie").is_some_and(|all| all.contains(SIGN_IN_COOKIE));
    let cookie = match (step, host) {
        ("preview", Some(host)) => format!("{}; Max-Age=600", host.id),
        ("console" | "cli" | "mcp", _) if has_cookie => "; Max-Age=0".into(),
        _ => return Ok(response),
    };
    let cookie = format!("{SIGN_IN_COOKIE}{cookie}; Path=/sign-in; HttpOnly; SameSite=Lax");
    response.headers_mut().append(header::SET_COOKIE, cookie.try_into().map_err(Error::internal)?);
    Ok(response)
}
