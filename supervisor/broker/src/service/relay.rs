//! Connections for a sandbox's own code, which calls its gateway with no credential.

use axum::Json;
use axum::body::Body;
use axum::http::{Method, Request};
use axum::response::{IntoResponse, Response};
use mayfly_types::{Code, ConnectionType, Error, Result, SandboxId};

use crate::answer::Answer;
use crate::service::broker::Broker;
use crate::service::connections::Granted;
use crate::service::http::HttpRequest;

const MAX_BODY_BYTES: usize = 8 << 20;

impl Broker {
    /// `target` is `NAME/PATH?QUERY`.
    pub async fn relay(&self, id: &SandboxId, target: &str, request: Request<Body>) -> Result<Response> {
        let (name, rest) = target.split_at(target.find(['/', '?']).unwrap_or(target.len()));
        let (org, sandbox) =
            self.sandboxes.behind_gateway(id).ok_or_else(|| Code::Forbidden.with("the sandbox has ended"))?;
        let grant = sandbox.connections.iter().find(|grant| grant.name == name);
        let grant = grant
            .ok_or_else(|| Code::Forbidden.with(format!("this sandbox was not given the connection {name:.100}")))?;
        let granted = self.open(&org, grant).await?;
        let (parts, body) = request.into_parts();
        let body = axum::body::to_bytes(body, MAX_BODY_BYTES).await;
        let body =
            body.map_err(|_| Code::TooLarge.with(format!("the body broke off, or is over {MAX_BODY_BYTES} bytes")))?;
        if granted.saved.kind == ConnectionType::Mcp {
            return self.relay_tools(&granted, &parts.method, rest, &body).await;
        }
        let headers =
            parts.headers.iter().filter_map(|(name, value)| Some((name.to_string(), value.to_str().ok()?.into())));
        let target = if rest.starts_with('/') { rest.into() } else { format!("/{rest}") };
        let request =
            HttpRequest { method: parts.method.to_string(), target, headers: headers.collect(), body: body.into() };
        let Answer { status, headers, body } = self.permit(&granted, request).await?.send().await?;
        let response =
            headers.into_iter().fold(Response::builder(), |response, (name, value)| response.header(name, value));
        response.status(status).body(Body::from_stream(body)).map_err(Error::internal)
    }

    async fn relay_tools(&self, granted: &Granted, method: &Method, path: &str, body: &[u8]) -> Result<Response> {
        match (method, path.strip_prefix("/tools/")) {
            (&Method::GET, None) if path == "/tools" => {
                Ok(Json(self.open_mcp(granted).await?.tools.clone()).into_response())
            }
            (&Method::POST, Some(tool)) => {
                self.permit_tool(granted, tool).await?;
                let arguments = serde_json::from_slice(if body.is_empty() { b"{}" } else { body });
                let arguments = arguments.map_err(|error| Error::invalid(format!("the arguments: {error}")))?;
                Ok(Json(self.open_mcp(granted).await?.call(granted, tool, arguments).await?).into_response())
            }
            _ => Err(Code::NotFound.with("an MCP connection takes GET /tools and POST /tools/NAME")),
        }
    }
}
