//! Git for guests. They call their gateway with no credential, and the supervisor calls their one repository with it.

use axum::body::Body;
use axum::http::{Method, Request};
use axum::response::{IntoResponse, Response};
use futures_util::TryStreamExt;
use hyper::body::Incoming;
use mayfly_types::{Code, Egress, Result, SandboxId};

use crate::input::git::Remote;
use crate::service::templates::Templates;

/// The only request headers that are passed on.
const REQUEST_HEADERS: [&str; 4] = ["accept", "content-type", "content-encoding", "git-protocol"];

impl Templates {
    async fn remote_of(&self, id: &SandboxId, is_push: bool) -> Result<Remote> {
        if let Some(remote) = self.fetch_permits.remote_of(id).filter(|_| !is_push) {
            return Ok(remote);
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

    /// Passes a guest's git request on to its repository. `path` is what follows `/git/`.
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
