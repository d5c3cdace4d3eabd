//! Git for guests. They call their gateway with no credential, and the supervisor calls their one repository with it.

use axum::body::Body;
use axum::http::{Method, Request};
use axum::response::{IntoResponse, Response};
use futures_util::TryStreamExt;
use hyper::body::Incoming;
use mayfly_protocol::{GATEWAY_ADDRESS, GATEWAY_PORT};
use mayfly_types::{Code, Egress, Result, SandboxId};
use mayfly_util::lock;

use crate::Templates;
use crate::git::Remote;

/// The only ones that are passed on.
const REQUEST_HEADERS: [&str; 4] = ["accept", "content-type", "content-encoding", "git-protocol"];

pub fn url() -> String {
    format!("http://{GATEWAY_ADDRESS}:{GATEWAY_PORT}/git")
}

/// Lets a build's machine read a repository until this is dropped.
pub struct Fetching<'a>(&'a Templates, SandboxId);

impl Drop for Fetching<'_> {
    fn drop(&mut self) {
        lock(&self.0.fetching).remove(&self.1);
    }
}

impl Templates {
    pub(crate) fn let_fetch(&self, machine: &SandboxId, remote: Remote) -> Fetching<'_> {
        lock(&self.fetching).insert(machine.clone(), remote);
        Fetching(self, machine.clone())
    }

    async fn remote_of(&self, id: &SandboxId, is_push: bool) -> Result<Remote> {
        if let Some(remote) = lock(&self.fetching).get(id).filter(|_| !is_push) {
            return Ok(remote.clone());
        }
        let refuse = |why: &str| Code::Forbidden.with(why);
        let (org, sandbox) = self.sandboxes.behind_gateway(id).ok_or_else(|| refuse("the sandbox has ended"))?;
        let repository = sandbox.source.filter(|source| source.trusted).and_then(|source| source.repository);
        let repository = repository.ok_or_else(|| refuse("this sandbox may not use a repository's token"))?;
        let (repository, secrets) = self.open_repository(&org, &repository).await?;
        match sandbox.network.egress {
            Egress::None => Err(refuse("this sandbox has no network")),
            _ if is_push && !repository.shown.allow_push => Err(refuse("the repository does not have `allow_push`")),
            _ => Ok(secrets.remote(&repository.shown)),
        }
    }

    /// `path` is what follows that of `url()`.
    pub async fn relay(&self, id: &SandboxId, path: &str, request: Request<Incoming>) -> Result<Response> {
        let (parts, body) = request.into_parts();
        let service = match parts.method {
            Method::GET => path.strip_prefix("info/refs?service="),
            Method::POST => Some(path),
            _ => None,
        };
        let service = service.filter(|service| matches!(*service, "git-upload-pack" | "git-receive-pack"));
        let service = service.ok_or_else(|| Code::NotFound.with("only git's fetch and push are served here"))?;
        let remote = self.remote_of(id, service == "git-receive-pack").await?;
        let pass_on = |call: reqwest::RequestBuilder| {
            let headers = REQUEST_HEADERS.iter().filter_map(|name| Some((*name, parts.headers.get(*name)?)));
            let call = headers.fold(call, |call, (name, value)| call.header(name, value));
            if parts.method == Method::POST { call.body(reqwest::Body::wrap(body)) } else { call }
        };
        let answer = remote.call(&self.host, parts.method.clone(), path, pass_on).await?;
        let kind =
            format!("application/x-{service}-{}", if parts.method == Method::GET { "advertisement" } else { "result" });
        if answer.headers().get("content-type").is_none_or(|found| *found != kind) {
            return Err(Code::RepositoryFailed.with(format!("{} does not answer as a git server does", remote.url)));
        }
        let body = Body::from_stream(answer.bytes_stream().map_err(reqwest::Error::without_url));
        Ok(([("content-type", kind)], body).into_response())
    }
}
