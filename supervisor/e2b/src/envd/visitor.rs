//! Lets a caller into a sandbox, by its access token or by a signed URL.

use std::sync::Arc;

use axum::http::HeaderMap;
use base64::prelude::{BASE64_STANDARD, Engine};
use mayfly_interfaces::{Access, Spot};
use mayfly_tenancy::Caller;
use mayfly_types::{Circumstance, Code, Error, Result, SandboxId, Status, limits};
use serde::Deserialize;

use crate::state::core::Core;
use crate::state::tokens::{Claim, Purpose};
use crate::wire::values::{DEFAULT_USER, text};

pub const ACCESS_TOKEN: &str = "x-access-token";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FileQuery {
    pub path: Option<String>,
    pub username: Option<String>,
    pub signature: Option<String>,
    pub signature_expiration: Option<i64>,
}

impl FileQuery {
    /// Gives what the URL's signature must be for.
    pub fn claim(&self, operation: &'static str) -> Result<Claim> {
        let path = self.path.clone().unwrap_or_default();
        let user = self.username.clone().unwrap_or_default();
        limits::text("path", &path, limits::PATH_BYTES)?;
        limits::text("username", &user, limits::NAME_BYTES)?;
        Ok(Claim { path, operation, user, expiry: self.signature_expiration })
    }
}

/// A caller who has been let into a sandbox.
#[derive(Clone)]
pub struct Visitor {
    core: Arc<Core>,
    caller: Caller,
    id: SandboxId,
    pub user: String,
}

impl Visitor {
    pub async fn access(&self) -> Result<Access> {
        self.core.host.guests.access(&self.caller, &self.id).await.map_err(|error| self.core.explain(&self.id, error))
    }

    pub fn spot(&self, path: String) -> Spot {
        Spot { place: mayfly_protocol::Place::Home(self.user.clone()), path }
    }

    /// Rewords an error that came during a call, so that the SDKs recognise it.
    pub fn explain(&self, error: Error) -> Error {
        match (error.code, error.circumstance) {
            (_, Some(Circumstance::NotRunning)) => error,
            (_, Some(Circumstance::HibernatedDuringCall)) => Code::SandboxEnded.with(error),
            (Code::SandboxEnded, None) => {
                error.code.with(format!("the sandbox was killed or reached its end of life: {error}"))
            }
            (_, None) => error,
        }
    }
}

impl Core {
    /// Rewords a failure to get into a sandbox. To an SDK, a sandbox that is not running is not there.
    pub fn explain(&self, id: &SandboxId, error: Error) -> Error {
        match error.code {
            Code::NotFound | Code::SandboxEnded | Code::Conflict => {
                // The SDKs look for the words "was not found".
                let message = format!("the sandbox {:.64} was not found: {error}", id.as_str());
                Code::SandboxEnded.with(message).because(Circumstance::NotRunning)
            }
            Code::PortClosed => error.code.with(format!("the sandbox is running but the port is not open: {error}")),
            _ => error,
        }
    }

    async fn admit(self: &Arc<Self>, caller: Caller, id: SandboxId, user: Option<String>) -> Result<Visitor> {
        let sandbox = self.host.sandboxes.get(&caller, &id).await.map_err(|error| self.explain(&id, error))?;
        if sandbox.status == Status::Running {
            self.note_holder(&id, &caller.key.id);
        }
        let user = user.filter(|user| !user.is_empty()).or(sandbox.run_as.user).unwrap_or(DEFAULT_USER.into());
        Ok(Visitor { core: self.clone(), caller, id, user })
    }

    pub async fn admit_by_token(
        self: &Arc<Self>,
        id: SandboxId,
        headers: &HeaderMap,
        user: Option<String>,
    ) -> Result<Visitor> {
        let caller = self.bearer(Purpose::Access, id.as_str(), "`X-Access-Token`", text(headers, ACCESS_TOKEN)).await?;
        self.admit(caller, id, user).await
    }

    pub async fn admit_to_files(
        self: &Arc<Self>,
        id: Option<SandboxId>,
        headers: &HeaderMap,
        operation: &'static str,
        query: &FileQuery,
    ) -> Result<Visitor> {
        let Some(signature) = &query.signature else {
            let id = id.ok_or_else(|| Code::Unauthorized.with("the URL has no `signature`"))?;
            return self.admit_by_token(id, headers, query.username.clone()).await;
        };
        let claim = query.claim(operation)?;
        let expiry = claim.expiry;
        let signer = match &id {
            Some(sandbox) => self.signer_for(sandbox, &claim, signature),
            None => self.search_for_signer(claim, signature.clone()).await?,
        };
        let (id, key) = signer
            .ok_or_else(|| Code::Unauthorized.with("the signature is not that of a live sandbox for this URL"))?;
        if expiry.is_some_and(|expiry| expiry < self.now().as_second()) {
            return Err(Code::Unauthorized.with("signature is already expired"));
        }
        self.admit(self.holder(key).await?, id, query.username.clone()).await
    }
}

/// The user is the name in Basic authentication, which has no password.
pub fn user_of(headers: &HeaderMap) -> Result<Option<String>> {
    let Some(encoded) = text(headers, "authorization").and_then(|value| value.strip_prefix("Basic ")) else {
        return Ok(None);
    };
    let login = BASE64_STANDARD.decode(encoded).ok().and_then(|login| String::from_utf8(login).ok());
    let login = login.ok_or_else(|| Error::invalid("`Authorization` is not a user's name in base64"))?;
    Ok(login.split(':').next().map(Into::into))
}
