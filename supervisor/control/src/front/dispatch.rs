//! Takes each request to what answers it, and words an error as that front door does.

use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use mayfly_api::reply::Failure;
use mayfly_preview::error_page;
use mayfly_tenancy::{Caller, Need};
use mayfly_types::{Code, HOST_HEADER, Result};
use percent_encoding::percent_decode_str;

use crate::db::hosts::called;
use crate::front::head::Head;
use crate::front::route::{Keyed, Route};
use crate::front::{audit, creates, hosts, lists, merged, reports, sandboxes, stored, visitors};
use crate::state::control::Control;

/// Tells whether a request is for a guest, so that no route of the API or the console may answer it.
pub fn is_for_guest(control: &Control, request: &Request) -> bool {
    control.previews.target(request.headers()).is_some() || request.headers().contains_key(mayfly_e2b::SANDBOX_HEADER)
}

pub async fn dispatch(control: &Control, request: Request) -> Response {
    let is_e2b = mayfly_e2b::is_addressed(&request);
    let is_preview = control.previews.target(request.headers()).is_some();
    let wants_page = is_preview && error_page::wants_page(request.headers());
    let (parts, body) = request.into_parts();
    match answer(&Head { control, parts }, body).await {
        Ok(response) => response,
        Err(error) if is_e2b => mayfly_e2b::Failure(error).into_response(),
        Err(error) if is_preview => mayfly_api::refuse_visitor(error, wants_page),
        Err(error) => Failure(error).into_response(),
    }
}

async fn answer(head: &Head<'_>, body: Body) -> Result<Response> {
    let control = head.control;
    // So a key works, and a revoked one fails, on every control plane and every host from the moment of the reply.
    control.catch_up().await?;
    if let Some(target) = control.previews.target(&head.parts.headers) {
        return visitors::preview(head, &target, body).await;
    }
    if let Some(sandbox) = head.header(mayfly_e2b::SANDBOX_HEADER) {
        return visitors::envd(head, sandbox, body).await;
    }
    if let Some(name) = head.header(HOST_HEADER) {
        return to_named_host(head, name, body).await;
    }

    let decoded = Vec::from_iter(
        head.parts.uri.path().split('/').skip(1).map(|part| percent_decode_str(part).decode_utf8_lossy()),
    );
    let segments = Vec::from_iter(decoded.iter().map(AsRef::as_ref));
    let method = if head.parts.method == "HEAD" { "GET" } else { head.parts.method.as_str() };
    match Route::of(method, &segments) {
        Route::Ready => hosts::ready(control).await,
        Route::Hook(repository) => visitors::hook(head, repository, body).await,
        Route::SignIn(step) => visitors::sign_in(head, step, body).await,
        Route::SignedFile => visitors::signed_file(head, body).await,
        Route::E2bUpload => visitors::e2b_upload(head, body).await,
        Route::VolumeContent(name) => visitors::volume_content(head, name, body).await,
        Route::Anonymous => head.send_to_eldest(None, body).await,
        Route::Keyed(keyed) => Box::pin(answer_caller(head, &head.caller().await?, keyed, body)).await,
    }
}

async fn answer_caller(head: &Head<'_>, caller: &Caller, route: Keyed<'_>, body: Body) -> Result<Response> {
    match route {
        Keyed::Create => creates::create(head, caller, body).await,
        Keyed::E2bCreate => creates::create_for_e2b(head, caller, body).await,
        Keyed::Sandbox(name, action) => sandboxes::call(head, caller, name, action, body).await,
        Keyed::Stored(kind, name) => stored::call(head, caller, kind, name, body).await,
        Keyed::CreateNamed(kind) => stored::create_named(head, caller, kind, body).await,
        Keyed::Branch(source) => stored::branch(head, caller, source, body).await,
        Keyed::Shares(name) => stored::shares(head, caller, name, body).await,
        Keyed::E2bTemplate(name) => stored::e2b_template(head, caller, name, body).await,
        Keyed::Home => stored::to_home(head, caller, body).await,
        Keyed::HomeWithTemplates => stored::to_home_with_templates(head, caller, body).await,
        Keyed::Definitions => head.send_to_eldest(Some(caller), body).await,
        Keyed::AddCredits => reports::add_credits(head, caller, body).await,
        Keyed::RemovePerson => merged::remove_person(head, caller, body).await,
        Keyed::Merged(list) => merged::list(head, caller, list).await,
        Keyed::Listed(list) => lists::list(head, caller, list).await,
        Keyed::Report(report) => reports::report(head, caller, report).await,
        Keyed::Operation(operation) => hosts::operate(head, caller, operation, body).await,
        Keyed::Audit => {
            caller.require(Need::Operate)?;
            audit::audit(head).await
        }
        Keyed::Repair => {
            caller.require(Need::Operate)?;
            audit::repair(head).await
        }
        Keyed::OneHost(need) => {
            caller.require(need)?;
            let how = "name one in the header `Mayfly-Host`, or with `mayfly --on-host`";
            Err(Code::Unsupported
                .with(format!("{:.200} is about one host, and this is a fleet: {how}", head.parts.uri.path())))
        }
    }
}

/// Sends an operator's request to one host as it is.
async fn to_named_host(head: &Head<'_>, name: &str, body: Body) -> Result<Response> {
    head.caller().await?.require(Need::Monitor)?;
    let host = called(&head.control.db().await?, name).await?;
    head.send(&host, body).await
}
