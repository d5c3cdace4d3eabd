//! The listener on which a host serves its control planes: the whole API, and the calls of the fleet itself.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Context;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use mayfly_api::reply::Failure;
use mayfly_api::{Front, Listeners, Vouched};
use mayfly_preview::Takeover;
use mayfly_types::config::Config;
use mayfly_types::{Code, Error, Result, TUNNEL_PROTOCOL};
use tokio::net::{TcpListener, UdpSocket};
use tokio_util::sync::CancellationToken;

use crate::db::membership;
use crate::member::exchange::Need;
use crate::member::link::Link;
use crate::member::state::Member;
use crate::protocol::calls::{Call, CarryOut, FindSigned, Inventory};
use crate::protocol::{DATABASE_PATH, DEFINITIONS_HEADER, STORAGE_HEADER, VOUCHED_HEADER};
use crate::transport::peer::answer;
use crate::transport::tls::{self, Clients};

const DATABASE_BUFFER_BYTES: usize = 64 * 1024;

pub struct Door {
    listener: TcpListener,
}

impl Door {
    /// Takes the address, and gives `config` the settings that every host of the fleet must share.
    pub async fn bind(config: &mut Config, link: &Link) -> anyhow::Result<Self> {
        let address = config.fleet_listen;
        let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
        if config.fleet_address.is_none() {
            let found = own_address(listener.local_addr()?, &link.control.address).await;
            config.fleet_address =
                Some(found.context("cannot tell this host's address: set `fleet_address`")?.to_string());
        }

        config.public_url.clone_from(&link.enrolment.public_url);
        config.preview_suffix.clone_from(&link.enrolment.preview_suffix);
        config.database_address.clone_from(&link.enrolment.database_address);
        Ok(Self { listener })
    }

    /// Serves until `stop`. `api` is the host's own.
    pub fn serve(self, member: Arc<Member>, api: Router, stop: CancellationToken) -> anyhow::Result<()> {
        let link = &member.parts.link;
        let tls = tls::server(link.identity.clone(), &link.authority, Clients::OnlyCertified)?;
        let tenancy = member.parts.tenancy.clone();

        let calls = Router::new()
            .route(CarryOut::PATH, post(carry_out))
            .route(Inventory::PATH, post(inventory))
            .route(FindSigned::PATH, post(find_signed))
            .route(DATABASE_PATH, get(database))
            .with_state(member.clone());
        let router = Router::new()
            .fallback_service(api)
            .layer(middleware::from_fn_with_state(Doorkeeper { member, calls }, keep));
        let front = Front { router, tls: Some(tls), tenancy, databases: None };
        tokio::spawn(mayfly_api::serve(Listeners { main: self.listener, only_databases: None }, front, stop));
        Ok(())
    }
}

/// Gives the address from which this host would reach the control planes, with the listener's port. It sends nothing.
async fn own_address(listening: SocketAddr, control: &str) -> anyhow::Result<SocketAddr> {
    if !listening.ip().is_unspecified() {
        return Ok(listening);
    }
    let socket = UdpSocket::bind(SocketAddr::new(listening.ip(), 0)).await?;
    socket.connect(control).await?;
    Ok(SocketAddr::new(socket.local_addr()?.ip(), listening.port()))
}

#[derive(Clone)]
struct Doorkeeper {
    member: Arc<Member>,
    calls: Router,
}

fn take_header(headers: &mut HeaderMap, name: &str) -> Option<String> {
    headers.remove(name).and_then(|value| value.to_str().map(str::to_owned).ok())
}

/// Tells a client's request, which has a version of the definitions, from a control plane's own call.
async fn keep(State(Doorkeeper { member, calls }): State<Doorkeeper>, mut request: Request, next: Next) -> Response {
    let Some(version) = take_header(request.headers_mut(), DEFINITIONS_HEADER) else {
        let service = hyper_util::service::TowerToHyperService::new(calls);
        return hyper::service::Service::call(&service, request).await.into_response();
    };
    if let Err(error) = prepare(&member, &version, &mut request).await {
        return Failure(error).into_response();
    }

    let is_told_first = must_tell_first(request.method(), request.uri().path());
    let response = next.run(request).await;
    if is_told_first && let Err(error) = member.flush().await {
        let why =
            format!("the host has answered {}, but the fleet does not know of that yet: {error}", response.status());
        return Failure(Code::NoAnswer.with(why)).into_response();
    }
    response
}

async fn prepare(member: &Arc<Member>, version: &str, request: &mut Request) -> Result<()> {
    if member.definitions.load(Ordering::SeqCst) < version.parse().map_err(Error::invalid)? {
        member.exchange(Need::AlsoToHear).await.map_err(|error| Code::NotReady.with(error))?;
    }
    if let Some(note) = take_header(request.headers_mut(), STORAGE_HEADER) {
        member.parts.link.note_storage(serde_json::from_str(&note).map_err(Error::invalid)?);
    }
    if let Some(key) = take_header(request.headers_mut(), VOUCHED_HEADER) {
        let caller = member.parts.tenancy.caller(key.into()).await?;
        request.extensions_mut().insert(Vouched(caller));
    }
    Ok(())
}

/// Tells whether a request may change what the fleet knows, so that its reply must wait until the fleet has been told.
///
/// Calls into a guest only add events, which follow within a moment.
fn must_tell_first(method: &Method, path: &str) -> bool {
    let segments: Vec<_> = path.split('/').skip(1).collect();
    match segments[..] {
        ["sign-in" | "oauth", ..] => true,
        // Whoever has seen a run or a build end must then find its credits, its receipt and its template.
        ["v1", "runs", _] | ["v1", "templates", "builds", _] => true,
        _ if method.is_safe() => false,
        ["v1", "host", ..] => false,
        ["v1", "sandboxes", _, "exec" | "processes" | "fs" | "repl" | "heartbeat", ..] => false,
        ["v1" | "v2" | "v3" | "sandboxes" | "templates" | "volumes" | "secrets", ..] => true,
        _ => false,
    }
}

async fn carry_out(State(member): State<Arc<Member>>, body: Body) -> Response {
    answer(body, async |CarryOut { subjects }| {
        member.exchange(Need::AlsoToHear).await?;
        member.await_orders(&subjects).await?;
        member.flush().await
    })
    .await
}

async fn inventory(State(member): State<Arc<Member>>, body: Body) -> Response {
    answer(body, async |Inventory {}| {
        let ids = member.parts.ledger.read(membership::inventory).await?;
        member.flush().await?;
        Ok(ids)
    })
    .await
}

async fn find_signed(State(member): State<Arc<Member>>, body: Body) -> Response {
    answer(body, async |FindSigned { is_read, uri }| {
        member.parts.services.e2b.signed_sandbox(is_read, &uri.parse().map_err(Error::invalid)?).await
    })
    .await
}

async fn database(State(member): State<Arc<Member>>, Extension(takeover): Extension<Takeover>) -> Response {
    let (near, far) = tokio::io::duplex(DATABASE_BUFFER_BYTES);
    takeover.join(near);
    let databases = member.parts.services.databases.clone();
    tokio::spawn(async move {
        if let Err(error) = mayfly_databases::serve_forwarded(databases, far).await {
            tracing::debug!("a database's client ended badly: {error}");
        }
    });
    let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, TUNNEL_PROTOCOL)];
    (StatusCode::SWITCHING_PROTOCOLS, headers).into_response()
}
