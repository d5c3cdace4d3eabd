//! The routes of a fleet's control plane. A host describes them, and has no other hosts to tell of.

use axum::Json;
use axum::http::StatusCode;
use mayfly_types::{Code, CreateJoinToken, FleetHost, JoinToken, SetDrain};

use crate::http::auth::{Monitor, Operate, Who};
use crate::http::reply::Result;

fn refuse<T>() -> Result<T> {
    Err(Code::Unsupported.with("this is the address of one host, and only a fleet's control plane can do that").into())
}

/// List the hosts of the fleet. At the address of one host, the list is empty.
#[utoipa::path(get, path = "/v1/hosts", responses((status = 200, description = "By name", body = Vec<FleetHost>)))]
pub async fn hosts(_: Who<Monitor>) -> Json<Vec<FleetHost>> {
    Json(Vec::new())
}

/// Stop or resume placing sandboxes on a host. What can hibernate moves to other hosts meanwhile.
#[utoipa::path(put, path = "/v1/hosts/{host}/drain", params(("host" = String, Path)), request_body = SetDrain,
    responses((status = 200, description = "The host", body = FleetHost)))]
pub async fn drain_host(_: Who<Operate>) -> Result<Json<FleetHost>> {
    refuse()
}

/// Give up on an unreachable host. Its sandboxes end with their resources abandoned, unless they are in the bucket.
#[utoipa::path(post, path = "/v1/hosts/{host}/lost", params(("host" = String, Path)),
    responses((status = 200, description = "The host", body = FleetHost)))]
pub async fn declare_host_lost(_: Who<Operate>) -> Result<Json<FleetHost>> {
    refuse()
}

/// Remove a host that is drained, unreachable or lost, and revoke its certificate.
#[utoipa::path(delete, path = "/v1/hosts/{host}", params(("host" = String, Path)),
    responses((status = 204, description = "It cannot come back")))]
pub async fn remove_host(_: Who<Operate>) -> Result<StatusCode> {
    refuse()
}

/// Make a token with which hosts join the fleet.
#[utoipa::path(post, path = "/v1/join-tokens", request_body = CreateJoinToken,
    responses((status = 200, description = "The token", body = JoinToken)))]
pub async fn create_join_token(_: Who<Operate>) -> Result<Json<JoinToken>> {
    refuse()
}

/// Revoke a token. The hosts that have joined with it stay.
#[utoipa::path(delete, path = "/v1/join-tokens/{name}", params(("name" = String, Path, description = "Its id")),
    responses((status = 204, description = "No host can join with it")))]
pub async fn revoke_join_token(_: Who<Operate>) -> Result<StatusCode> {
    refuse()
}
