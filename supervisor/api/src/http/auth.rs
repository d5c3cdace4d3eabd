//! Who is calling. A handler cannot reach the backend without naming, in a type, what it needs of its caller.

use std::marker::PhantomData;
use std::sync::Arc;

use axum::extract::{FromRequestParts, RawPathParams};
use axum::http::request::Parts;
use axum::http::{HeaderMap, header};
use mayfly_interfaces::{Access, Interfaces};
use mayfly_tenancy::{Caller, Need, Tenancy};
use mayfly_types::{Code, Error, ProcessId, SandboxId, limits};

use crate::backend::{Backend, Services};
use crate::http::reply::{Failure, Result};

/// A type that names what a route needs of its caller.
pub trait Gate: Send {
    const NEED: Need;
}

macro_rules! gates {
    ($($name:ident),*) => {$(
        pub struct $name;

        impl Gate for $name {
            const NEED: Need = Need::$name;
        }
    )*};
}

gates!(Look, Use, Review, Oversee, Manage, Maintain, HoldKeys, Administer, Monitor, Operate);

/// A request whose caller may pass the gate `G`.
pub struct Scope<G> {
    pub host: Interfaces,
    pub builds: Arc<mayfly_templates::Templates>,
    pub broker: Arc<mayfly_broker::Broker>,
    pub runs: Arc<mayfly_runs::Runs>,
    pub databases: Arc<mayfly_databases::Databases>,
    pub clock: mayfly_util::Clock,
    pub tenancy: Arc<Tenancy>,
    pub caller: Caller,
    /// What the path names, if it names anything.
    pub id: SandboxId,
    /// The id as the path has it, where it may be a name or the start of an id.
    pub given_id: String,
    pub process: ProcessId,
    pub name: String,
    gate: PhantomData<G>,
}

/// A request whose caller may pass the gate `G`, on a route that works even if no sandbox can be created.
pub struct Who<G> {
    pub backend: Arc<Backend>,
    pub tenancy: Arc<Tenancy>,
    pub caller: Caller,
    pub name: String,
    gate: PhantomData<G>,
}

async fn parameter(parts: &mut Parts, wanted: &str) -> Result<String> {
    let parameters = RawPathParams::from_request_parts(parts, &()).await.map_err(Error::invalid)?;
    let value = parameters.iter().find_map(|(name, value)| (name == wanted).then_some(value)).unwrap_or_default();
    limits::text(wanted, value, limits::NAME_BYTES)?;
    Ok(value.to_owned())
}

/// Gives the id that a path means by a name, or by the start of an id.
async fn whole_id(services: &Services, caller: &Caller, path: &str, given: &str) -> Result<String> {
    let id = match path.split('/').nth(2) {
        _ if given.is_empty() => String::new(),
        Some("sandboxes" | "environments") => services.host.sandboxes.resolve(caller, given).await?.to_string(),
        Some("snapshots") => services.host.snapshots.resolve(caller, given).await?,
        Some("runs") => services.runs.resolve(caller, given).await?,
        Some("templates") => services.builds.resolve(caller, given).await?,
        _ => given.into(),
    };
    Ok(id)
}

/// The console shows its key only until that has been used.
pub fn note_use(backend: &Backend, caller: &Caller, secret: &str) {
    if let Some(file) = backend.console_key.as_ref().filter(|_| caller.key.name == mayfly_types::CONSOLE_KEY)
        && std::fs::read_to_string(file).is_ok_and(|shown| shown.trim() == secret)
        && let Err(error) = std::fs::remove_file(file)
    {
        tracing::error!("cannot take the used key off the console: {error}");
    }
}

/// The caller of a request that the MCP server makes within this process.
#[derive(Clone)]
pub struct Vouched(pub Caller);

pub fn bearer(headers: &HeaderMap) -> mayfly_types::Result<String> {
    let credentials = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let secret =
        credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, secret)| secret.trim().into());
    secret.ok_or_else(|| Code::Unauthorized.with("send an API key as `Authorization: Bearer KEY`"))
}

async fn identify(parts: &Parts, backend: &Backend) -> Result<Caller> {
    if let Some(Vouched(caller)) = parts.extensions.get() {
        return Ok(caller.clone());
    }
    let secret = bearer(&parts.headers)?;
    let caller = backend.tenancy.authenticate(&secret).await?;
    note_use(backend, &caller, &secret);
    Ok(caller)
}

impl<G: Gate> FromRequestParts<Arc<Backend>> for Who<G> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, backend: &Arc<Backend>) -> Result<Self> {
        let tenancy = backend.tenancy.clone();
        let caller = identify(parts, backend).await?;
        caller.require(G::NEED)?;
        parts.extensions.insert(caller.clone());
        let name = parameter(parts, "name").await?;
        Ok(Self { backend: backend.clone(), tenancy, caller, name, gate: PhantomData })
    }
}

impl<G: Gate> FromRequestParts<Arc<Backend>> for Scope<G> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, backend: &Arc<Backend>) -> Result<Self> {
        let Who { tenancy, caller, name, gate, .. } = Who::from_request_parts(parts, backend).await?;

        let process = parameter(parts, "process").await?.into();
        let services = backend.services()?;
        let given_id = parameter(parts, "id").await?;
        let id = whole_id(&services, &caller, parts.uri.path(), &given_id).await?.into();
        let host = services.host.clone();
        let builds = services.builds.clone();
        let clock = backend.clock.clone();
        let broker = services.broker.clone();
        let runs = services.runs.clone();
        let databases = services.databases.clone();
        Ok(Self { host, builds, broker, runs, databases, clock, tenancy, caller, id, given_id, process, name, gate })
    }
}

impl Scope<Use> {
    pub async fn access(&self) -> Result<Access> {
        Ok(self.host.guests.access(&self.caller, &self.id).await?)
    }
}
