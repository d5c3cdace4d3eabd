//! Volumes. A volume's id is its name.

use axum::http::StatusCode;
use mayfly_protocol::FIRST_USER;
use mayfly_tenancy::{IdempotencyKey, Need};
use mayfly_types::{CreateVolume, Mib, Volume, VolumeFilter};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::control::auth::Who;
use crate::state::tokens::Purpose;
use crate::wire::reply::{self, Json, Reply};

/// E2B's volumes have no size. Ours take only the room that they use, and can be grown.
const SIZE: Mib = Mib(10_240);

/// What its token is for: not a later volume of the same name.
pub fn subject(volume: &Volume) -> String {
    format!("{} {}", volume.name, volume.created_at)
}

fn with_token(who: &Who, volume: &Volume) -> Value {
    let token = who.core.tokens.issue(Purpose::Volume, &subject(volume), &who.caller.key.id);
    json!({"volumeID": volume.name, "name": volume.name, "token": token})
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Create {
    name: String,
}

pub async fn create(who: Who, Json(Create { name }): Json<Create>) -> Reply {
    let request = CreateVolume { name, size_mb: Some(SIZE), uid: Some(FIRST_USER), ..CreateVolume::default() };
    let volume = who.core.host.volumes.create(&who.caller, request, IdempotencyKey::default()).await?;
    reply::json(StatusCode::CREATED, with_token(&who, &volume))
}

pub async fn list(who: Who) -> Reply {
    let all = who.core.host.volumes.list(&who.caller, VolumeFilter::default()).await?;
    reply::json(
        StatusCode::OK,
        all.iter().map(|volume| json!({"volumeID": volume.name, "name": volume.name})).collect(),
    )
}

pub async fn describe(who: Who) -> Reply {
    who.caller.require(Need::Manage)?;
    reply::json(StatusCode::OK, with_token(&who, &who.core.host.volumes.get(&who.caller, who.name.clone()).await?))
}

pub async fn delete(who: Who) -> Reply<StatusCode> {
    let _guards = who.destroy_volume_helpers([who.name.clone()].into()).await?;
    who.core.host.volumes.delete(&who.caller, &who.name).await?;
    Ok(StatusCode::NO_CONTENT)
}
