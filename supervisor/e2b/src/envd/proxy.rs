//! The envd proxy: serves requests for a port of a sandbox, which the host name or a header names.
//!
//! The supervisor answers for envd's port itself, and relays the others.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};

use mayfly_preview::Target;
use mayfly_types::{Code, Error, INTERPRETER_PORT, Result, SandboxId, Visibility};

use crate::envd::visitor::{ACCESS_TOKEN, user_of};
use crate::envd::{filesystem, process, transfer};
use crate::state::core::Core;
use crate::state::tokens::Purpose;
use crate::wire::connect::{self, Pace};
use crate::wire::reply::{self, Failure, unsupported};
use crate::wire::values::text;

pub const ENVD_PORT: u16 = 49983;
pub const SANDBOX: &str = "e2b-sandbox-id";
const PORT: &str = "e2b-sandbox-port";
const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
const PORT_TOKENS: [(Purpose, &str); 2] = [(Purpose::Traffic, TRAFFIC_TOKEN), (Purpose::Access, ACCESS_TOKEN)];

/// The application may have a token of its own under the same name.
pub fn has_token(core: &Core, id: &SandboxId, headers: &HeaderMap) -> bool {
    let is_ours = |purpose, token| core.tokens.verify(purpose, id.as_str(), token).is_some();
    PORT_TOKENS.iter().any(|(purpose, name)| text(headers, name).is_some_and(|token| is_ours(*purpose, token)))
}

pub fn names_sandbox(request: &Request) -> bool {
    request.headers().contains_key(SANDBOX)
}

/// A signed URL may have nothing but its path to go by.
pub fn is_addressed(request: &Request) -> bool {
    names_sandbox(request) || request.uri().path() == "/files"
}

async fn call(core: &Arc<Core>, id: SandboxId, request: Request) -> Response {
    let (parts, body) = request.into_parts();
    let headers = &parts.headers;
    let path = parts.uri.path();
    let admitted = async {
        let visitor = core.admit_by_token(id, headers, user_of(headers)?).await?;
        connect::require_plain_json(headers)?;
        Ok::<_, Error>(visitor)
    };
    if !connect::is_stream(headers) {
        let answer = async {
            let visitor = admitted.await?;
            let answer = match path.strip_prefix(process::SERVICE) {
                Some(method) => process::call(&visitor, method, body).await,
                None => filesystem::call(&visitor, path.trim_start_matches(filesystem::SERVICE), body).await,
            };
            answer.map_err(|error| visitor.explain(error))
        };
        return connect::unary(answer.await);
    }
    let begin = async {
        let visitor = admitted.await?;
        let messages = connect::Messages::new(mayfly_body::pieces(body));
        let begun = match path.strip_prefix(process::SERVICE) {
            Some(method) => process::stream(&visitor, method, headers, messages).await,
            None => filesystem::stream(&visitor, path.trim_start_matches(filesystem::SERVICE), headers, messages).await,
        };
        let (pace, replies) = begun.map_err(|error| visitor.explain(error))?;
        Ok((pace, replies.map(move |reply| reply.map_err(|error| visitor.explain(error))).boxed()))
    };
    let (pace, replies) = begin.await.unwrap_or_else(|error| (Pace::default(), stream::iter([Err(error)]).boxed()));
    connect::streamed(pace, replies)
}

async fn envd(core: &Arc<Core>, id: Option<SandboxId>, request: Request) -> Result<Response> {
    let method = request.method().clone();
    let path = request.uri().path();
    match (method, path, id) {
        (method @ (Method::GET | Method::POST), "/files", id) => {
            let query = reply::query(request.uri())?;
            let is_read = method == Method::GET;
            let visitor =
                core.admit_to_files(id, request.headers(), if is_read { "read" } else { "write" }, &query).await?;
            let done = if is_read {
                transfer::download(&visitor, query).await
            } else {
                transfer::upload(&visitor, query, request).await
            };
            done.map_err(|error| visitor.explain(error))
        }
        (Method::GET, "/health", Some(id)) => {
            core.admit_by_token(id, request.headers(), None).await?.access().await?;
            Ok(StatusCode::NO_CONTENT.into_response())
        }
        (Method::POST, _, Some(id)) if path.starts_with(process::SERVICE) || path.starts_with(filesystem::SERVICE) => {
            Ok(call(core, id, request).await)
        }
        (method, ..) => Err(unsupported(format_args!("envd's {method} {path:.200}"))),
    }
}

/// Relays a request to a port. `is_own_host` is true if it came to the port's own name, where a cookie counts too.
async fn relay(core: &Core, target: Target, is_own_host: bool, mut request: Request) -> Result<Response> {
    let policy = core.host.preview_access.policy(&target.sandbox)?;
    // The SDKs manage contexts with the traffic token alone. To do anything else with the interpreter is to run commands.
    let runs_code = target.port == INTERPRETER_PORT && request.uri().path().split('/').nth(1) != Some("contexts");
    let mut key = None;
    let headers = request.headers_mut();
    for (purpose, name) in PORT_TOKENS {
        if let Some(found) =
            text(headers, name).and_then(|token| core.tokens.verify(purpose, target.sandbox.as_str(), token))
        {
            headers.remove(name);
            key = Some(found).filter(|_| name == ACCESS_TOKEN || !runs_code).or(key);
        }
    }
    let is_open = policy.visibility == Visibility::Public && target.port != INTERPRETER_PORT;
    let tunnel = match key {
        Some(key) => {
            let caller = core.holder(key).await?;
            if runs_code && request.method() == Method::POST {
                core.host.guests.access(&caller, &target.sandbox).await?.log_code(None).await;
            }
            core.host.guests.connect(&caller, &target.sandbox, target.port).await?
        }
        None if is_own_host => {
            let is_leased = core.host.leases.is_leased(&target.sandbox);
            let handled = core.previews.handle(&*core.host.preview_access, &core.tenancy, target, request).await;
            // E2B answers a stranger with 403.
            return handled.map_err(|error| match error.code {
                Code::Unauthorized if is_leased => Code::Forbidden.with(error),
                _ => error,
            });
        }
        None if is_open => {
            mayfly_tenancy::client::admit_visitor(&policy.org)?;
            core.host.preview_access.visit(&target.sandbox, target.port).await?
        }
        None => return Err(Code::Unauthorized.with("this port is private: send the sandbox's token")),
    };
    let mut response = core.previews.relay(tunnel, target.port, &policy, request).await?;
    if !is_own_host {
        disown(response.headers_mut());
    }
    Ok(response)
}

/// A guest's reply under the API's name must not pass for the console's own, in a cache or a browser.
fn disown(headers: &mut HeaderMap) {
    headers.remove(header::SET_COOKIE);
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
}

/// A host's name comes before headers, or one preview's page could read another's.
pub async fn serve(core: &Arc<Core>, host: Option<Target>, request: Request) -> Response {
    let served = async {
        let is_own_host = host.is_some();
        let headers = request.headers();
        let port = text(headers, PORT).map_or(Ok(ENVD_PORT), str::parse);
        let port = port.map_err(|_| Error::invalid("`E2b-Sandbox-Port` is not a port"))?;
        match host.or_else(|| Some(Target { sandbox: text(headers, SANDBOX)?.to_owned().into(), port })) {
            Some(target) if target.port != ENVD_PORT => {
                let id = target.sandbox.clone();
                relay(core, target, is_own_host, request).await.map_err(|error| core.explain(&id, error))
            }
            target => envd(core, target.map(|target| target.sandbox), request).await,
        }
    };
    served.await.unwrap_or_else(|error| match error.code {
        Code::SandboxEnded => reply::with_status(502, &error),
        _ => Failure(error).into_response(),
    })
}
