//! Volumes. A volume's id is its name.

use axum::http::StatusCode;
use mayfly_catalog::Class;
use mayfly_protocol::FIRST_USER;
use mayfly_tenancy::{IdempotencyKey, Need};
use mayfly_types::{CreateVolume, Mib, Volume, VolumeFilter};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::auth::Who;
use crate::reply::{self, Json, Reply};
use crate::tokens::Purpose;

/// E2B's have no size. This one is thin, and can be grown.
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
    let sandboxes = &who.core.sandboxes;
    let request = CreateVolume { name, size_mb: Some(SIZE), ..CreateVolume::default() };
    let allowance = sandboxes.allowance(&who.caller.org);
    let volume = who
        .core
        .catalog
        .create_volume_for(FIRST_USER, &who.caller, request, allowance, sandboxes.clone(), IdempotencyKey::default())
        .await?;
    reply::json(StatusCode::CREATED, with_token(&who, &volume))
}

pub async fn list(who: Who) -> Reply {
    let all = who.core.catalog.volumes(&who.caller, VolumeFilter::default()).await?;
    reply::json(
        StatusCode::OK,
        all.iter().map(|volume| json!({"volumeID": volume.name, "name": volume.name})).collect(),
    )
}

pub async fn describe(who: Who) -> Reply {
    who.caller.require(Need::Manage)?;
    reply::json(StatusCode::OK, with_token(&who, &who.core.catalog.volume(&who.caller, who.name.clone()).await?))
}

pub async fn delete(who: Who) -> Reply<StatusCode> {
    let _turns = who.dismiss_porters([who.name.clone()].into()).await?;
    who.core.sandboxes.delete(&who.caller, Class::Volume, &who.name, false).await?;
    Ok(StatusCode::NO_CONTENT)
}
