//! A control plane's two listeners: one for clients, and one for hosts.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use mayfly_api::reply::Failure;
use mayfly_api::{Front, Listeners, Vouched};
use mayfly_databases::Listener;
use mayfly_fleet::protocol::VOUCHED_HEADER;
use mayfly_fleet::protocol::calls::{Call, Join};
use mayfly_fleet::transport::tls::{self, Clients};
use mayfly_types::Result;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::front::databases::Databases;
use crate::front::dispatch::{dispatch, is_for_guest};
use crate::members::routes;
use crate::operations::upkeep;
use crate::state::control::Control;

/// Serves until `stop`. `certificate` is the one that clients see.
pub async fn serve(
    control: Arc<Control>,
    for_clients: Listeners,
    for_hosts: TcpListener,
    certificate: Option<Arc<rustls::ServerConfig>>,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let tenancy = control.replica.tenancy.clone();
    let databases = Databases { control: control.clone(), listener: Listener::new(certificate.clone())? };
    let clients = Front {
        router: client_routes(control.clone()),
        tls: certificate,
        tenancy: tenancy.clone(),
        databases: Some(Arc::new(databases)),
    };

    let mutual = tls::server(control.identity.clone(), &control.secrets.of_hosts.certificate, Clients::AlsoStrangers)?;
    let router = Router::new().fallback(serve_host).with_state(control.clone());
    let hosts = Front { router, tls: Some(mutual), tenancy, databases: None };

    tokio::spawn(stop.clone().run_until_cancelled_owned(upkeep::run(control)));
    tokio::join!(
        mayfly_api::serve(for_clients, clients, stop.clone()),
        mayfly_api::serve(Listeners { main: for_hosts, only_databases: None }, hosts, stop),
    );
    Ok(())
}

/// The console and the API's description are served here, and need neither PostgreSQL nor a host.
fn client_routes(control: Arc<Control>) -> Router {
    let own = mayfly_console::routes()
        .route("/v1/openapi.json", get(async || axum::Json(mayfly_api::openapi())))
        .fallback(serve_client)
        .method_not_allowed_fallback(serve_client)
        .with_state(control.clone());
    Router::new().fallback_service(own).layer(middleware::from_fn_with_state(control, divert))
}

async fn divert(State(control): State<Arc<Control>>, request: Request, next: Next) -> Response {
    if is_for_guest(&control, &request) { dispatch(&control, request).await } else { next.run(request).await }
}

async fn serve_client(State(control): State<Arc<Control>>, request: Request) -> Response {
    dispatch(&control, request).await
}

async fn serve_host(State(control): State<Arc<Control>>, request: Request) -> Response {
    if request.uri().path() == Join::PATH {
        return routes::join(&control, request).await;
    }
    serve_member(&control, request).await.unwrap_or_else(|error| Failure(error).into_response())
}

/// A host makes the fleet's own calls, and requests of the API for the tools of its MCP server.
async fn serve_member(control: &Control, mut request: Request) -> Result<Response> {
    let member = routes::identify(control, request.extensions_mut().remove()).await?;
    let Some(key) = request.headers_mut().remove(VOUCHED_HEADER) else {
        return routes::serve(control, member, request).await;
    };
    control.catch_up().await?;
    let caller = control.replica.tenancy.caller(String::from_utf8_lossy(key.as_bytes()).into_owned().into()).await?;
    request.extensions_mut().insert(Vouched(caller));
    Ok(dispatch(control, request).await)
}
