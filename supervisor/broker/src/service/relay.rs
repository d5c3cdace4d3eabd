//! Connections for a sandbox's own code, which calls its gateway with no credential.

use async_trait::async_trait;
use axum::Json;
use axum::body::Body;
use axum::http::{Method, Request};
use axum::response::{IntoResponse, Response};
use futures_util::TryStreamExt;
use mayfly_types::{Code, ConnectionType, Error, OrgId, Result, Sandbox, SandboxId};

use crate::answer::Answer;
use crate::service::broker::Broker;
use crate::service::connections::Granted;
use crate::service::http::{HttpRequest, Payload, is_opaque};

const MAX_BODY_BYTES: usize = 8 << 20;
/// The limit on a body that is passed on as it comes, such as a push.
const MAX_STREAMED_BYTES: u64 = 16 << 30;

/// A call that has passed its checks, and is about to be sent.
pub struct ConnectionCall {
    pub connection: String,
    pub method: String,
    /// The path below the connection's URL, without its query.
    pub path: String,
}

/// Counts, charges and logs the calls that guests make to connections.
#[async_trait]
pub trait CallMeter: Send + Sync {
    /// The call is sent only if this succeeds.
    async fn admit(&self, org: &OrgId, sandbox: &Sandbox, call: ConnectionCall) -> Result<()>;
}

/// Who makes a call, and where it goes.
pub(super) struct Relayed<'a> {
    pub org: OrgId,
    pub sandbox: Sandbox,
    pub granted: Granted,
    /// A path below the connection's URL, with its query.
    pub target: &'a str,
    /// The host name by which the guest has called, unless it has named the connection.
    pub host: Option<&'a str>,
}

impl Relayed<'_> {
    async fn admit(&self, method: &Method, meter: &dyn CallMeter) -> Result<()> {
        let path = self.target.split('?').next().unwrap_or_default();
        let call = ConnectionCall {
            connection: self.granted.saved.name.clone(),
            method: method.to_string(),
            path: self.granted.scrubber.text(path),
        };
        meter.admit(&self.org, &self.sandbox, call).await
    }
}

async fn whole(body: Body) -> Result<Vec<u8>> {
    let too_large = |_| {
        let why = format!("the body broke off, or is over {MAX_BODY_BYTES} bytes");
        Code::TooLarge.with(format!("{why}: only git's and `application/octet-stream` can be larger"))
    };
    Ok(axum::body::to_bytes(body, MAX_BODY_BYTES).await.map_err(too_large)?.into())
}

fn streamed(body: Body) -> reqwest::Body {
    let mut total = 0;
    let pieces = body.into_data_stream().map_err(Error::invalid).and_then(move |piece| {
        total += piece.len() as u64;
        let too_large = || Code::TooLarge.with(format!("the body is over {MAX_STREAMED_BYTES} bytes"));
        std::future::ready(if total > MAX_STREAMED_BYTES { Err(too_large()) } else { Ok(piece) })
    });
    reqwest::Body::wrap_stream(pieces)
}

impl Broker {
    pub(super) fn caller_of_gateway(&self, id: &SandboxId) -> Result<(OrgId, Sandbox)> {
        self.sandboxes.behind_gateway(id).ok_or_else(|| Code::Forbidden.with("the sandbox has ended"))
    }

    /// `target` is `NAME/PATH?QUERY`.
    pub async fn relay(
        &self,
        id: &SandboxId,
        target: &str,
        request: Request<Body>,
        meter: &dyn CallMeter,
    ) -> Result<Response> {
        let (name, target) = target.split_at(target.find(['/', '?']).unwrap_or(target.len()));
        let (org, sandbox) = self.caller_of_gateway(id)?;
        let Some(grant) = sandbox.connections.iter().find(|grant| grant.name == name) else {
            return Err(Code::Forbidden.with(format!("this sandbox was not given the connection {name:.100}")));
        };
        let granted = self.open_for_sandbox(&org, &sandbox, grant).await?;
        let relayed = Relayed { org, sandbox, granted, target, host: None };
        match relayed.granted.saved.kind {
            ConnectionType::Mcp => self.relay_tools(relayed, request, meter).await,
            ConnectionType::Http => self.relay_http(relayed, request, meter).await,
        }
    }

    pub(super) async fn relay_http(
        &self,
        relayed: Relayed<'_>,
        request: Request<Body>,
        meter: &dyn CallMeter,
    ) -> Result<Response> {
        let (parts, body) = request.into_parts();
        let mut headers = Vec::new();
        for (name, value) in &parts.headers {
            headers.extend(value.to_str().map(|value| (name.to_string(), value.to_owned())));
        }
        let sets_type = relayed.granted.target.headers.keys().any(|name| name.eq_ignore_ascii_case("content-type"));
        let body = match is_opaque(&headers) && !sets_type {
            true => Payload::Streamed(streamed(body)),
            false => Payload::Whole(whole(body).await?),
        };
        let target =
            if relayed.target.starts_with('/') { relayed.target.into() } else { format!("/{}", relayed.target) };
        let request = HttpRequest { method: parts.method.to_string(), target, headers, body };

        let permit = self.permit(&relayed.granted, request, relayed.host).await?;
        relayed.admit(&parts.method, meter).await?;
        let Answer { status, headers, body } = permit.send().await?;
        let mut response = Response::builder().status(status);
        for (name, value) in headers {
            response = response.header(name, value);
        }
        response.body(Body::from_stream(body)).map_err(Error::internal)
    }

    async fn relay_tools(
        &self,
        relayed: Relayed<'_>,
        request: Request<Body>,
        meter: &dyn CallMeter,
    ) -> Result<Response> {
        let (parts, body) = request.into_parts();
        let granted = &relayed.granted;
        match (&parts.method, relayed.target.strip_prefix("/tools/")) {
            (&Method::GET, None) if relayed.target == "/tools" => {
                relayed.admit(&parts.method, meter).await?;
                Ok(Json(self.open_mcp(granted).await?.tools.clone()).into_response())
            }
            (&Method::POST, Some(tool)) => {
                self.permit_tool(granted, tool).await?;
                let body = whole(body).await?;
                let arguments = serde_json::from_slice(if body.is_empty() { b"{}" } else { &body });
                let arguments = arguments.map_err(|error| Error::invalid(format!("the arguments: {error}")))?;
                relayed.admit(&parts.method, meter).await?;
                let session = self.open_mcp(granted).await?;
                Ok(Json(self.call_tool(&session, granted, tool, arguments).await?).into_response())
            }
            _ => Err(Code::NotFound.with("an MCP connection takes GET /tools and POST /tools/NAME")),
        }
    }
}
