//! The files of a volume, for whoever has its token.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use mayfly_interfaces::{Access, Spot};
use mayfly_protocol::{Attributes, Entry};
use mayfly_tenancy::Caller;
use mayfly_types::{Code, Result, limits};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::control::auth::names;
use crate::control::volumes;
use crate::envd::filesystem::{self, Kind};
use crate::envd::transfer;
use crate::state::core::Core;
use crate::state::tokens::Purpose;
use crate::wire::reply::{self, Failure, Json, Reply};
use crate::wire::values::text;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Query {
    path: String,
    depth: Option<u32>,
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
    force: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Change {
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
}

fn attributes(uid: Option<u32>, gid: Option<u32>, mode: Option<u32>) -> Result<Attributes> {
    if let Some(mode) = &mode {
        limits::within("mode", (*mode).into(), 0..=0o7777)?;
    }
    Ok(Attributes { uid, gid, mode })
}

/// A request whose token is good.
pub struct Call {
    core: Arc<Core>,
    caller: Caller,
    volume: String,
    query: Query,
}

impl FromRequestParts<Arc<Core>> for Call {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, core: &Arc<Core>) -> Reply<Self> {
        let [volume, _] = names(parts).await?;
        let token = text(&parts.headers, "authorization").and_then(|value| value.strip_prefix("Bearer "));
        // The token is not yet known to be good, so nothing may tell its bearer what there is.
        let find_subject = async {
            let key = token.and_then(|token| token.split_once('.')).map_or("", |(key, _)| key);
            let caller = core.holder(key.to_owned().into()).await?;
            Ok::<_, mayfly_types::Error>(volumes::subject(&core.host.volumes.get(&caller, volume.clone()).await?))
        };
        let subject = match find_subject.await {
            Err(error) if error.code == Code::TooManyCalls => return Err(error.into()),
            found => found.unwrap_or_default(),
        };
        let caller = core.bearer(Purpose::Volume, &subject, "the volume's token", token).await?;
        Ok(Self { core: core.clone(), caller, volume, query: reply::query(&parts.uri)? })
    }
}

impl Call {
    async fn reach(&self) -> Result<(Access, Spot)> {
        limits::text("path", &self.query.path, limits::PATH_BYTES)?;
        let (access, place) = self.core.reach(&self.caller, &self.volume).await?;
        Ok((access, Spot { place, path: self.query.path.clone() }))
    }

    fn attributes(&self) -> Result<Attributes> {
        attributes(self.query.uid, self.query.gid, self.query.mode)
    }
}

fn stat(entry: &Entry) -> Value {
    let kind = match filesystem::kind(entry) {
        _ if entry.target.is_some() => "symlink",
        Kind::File => "file",
        Kind::Directory => "directory",
        Kind::Link | Kind::Other => "unknown",
    };
    let [atime, mtime, ctime] = entry.times.map(filesystem::time);
    json!({
        "name": filesystem::name(entry), "type": kind, "path": entry.path, "size": entry.size, "mode": entry.mode & 0o7777,
        "uid": entry.uid, "gid": entry.gid, "atime": atime, "mtime": mtime, "ctime": ctime, "target": entry.target,
    })
}

pub async fn describe(call: Call) -> Reply {
    let (access, spot) = call.reach().await?;
    reply::json(StatusCode::OK, stat(&access.describe(spot).await?))
}

pub async fn change(call: Call, Json(Change { uid, gid, mode }): Json<Change>) -> Reply {
    let attributes = attributes(uid, gid, mode)?;
    let (access, spot) = call.reach().await?;
    reply::json(StatusCode::OK, stat(&access.change_attributes(spot, attributes).await?))
}

pub async fn remove(call: Call) -> Reply<StatusCode> {
    let (access, spot) = call.reach().await?;
    access.delete(spot).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn list(call: Call) -> Reply {
    let (access, spot) = call.reach().await?;
    let entries = access.walk(spot, call.query.depth.unwrap_or(1)).await?;
    reply::json(StatusCode::OK, entries.iter().filter(|entry| entry.path != "/lost+found").map(stat).collect())
}

pub async fn make_directory(call: Call) -> Reply {
    let attributes = call.attributes()?;
    let is_forced = call.query.force == Some(true);
    let (access, spot) = call.reach().await?;
    let entry = match access.make_directory(spot.clone(), attributes, is_forced).await {
        Err(error) if error.code == Code::Conflict && is_forced => access.describe(spot).await,
        made => made,
    };
    reply::json(StatusCode::CREATED, stat(&entry?))
}

pub async fn read(call: Call) -> Reply {
    let (access, spot) = call.reach().await?;
    Ok(transfer::attachment(access.fetch(spot).await?))
}

pub async fn write(call: Call, body: Body) -> Reply {
    let attributes = call.attributes()?;
    let replace = call.query.force == Some(true);
    let (access, spot) = call.reach().await?;
    let entry = access.store(spot, attributes, Default::default(), replace, mayfly_body::steady_pieces(body)).await?;
    reply::json(StatusCode::CREATED, stat(&entry))
}
