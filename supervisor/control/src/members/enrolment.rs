//! Tokens, joining, and the renewal of certificates.

use std::time::Duration;

use mayfly_fleet::protocol::calls::{Enrolment, Join, Joined};
use mayfly_fleet::protocol::token::Token;
use mayfly_tenancy::Caller;
use mayfly_types::{Code, CreateJoinToken, Error, InstanceId, JoinToken, Result, limits, new_id, random_bytes};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::db::connection::{begin, commit};
use crate::db::{definitions, hosts};
use crate::model::host::Host;
use crate::state::control::Control;
use crate::state::secrets::HostKey;

const DEFAULT_TOKEN_SECONDS: u64 = 24 * 3600;

pub async fn create_token(control: &Control, caller: &Caller, request: CreateJoinToken) -> Result<JoinToken> {
    limits::seconds("expires_in_seconds", request.expires_in_seconds)?;
    let expires_at = control.now() + Duration::from_secs(request.expires_in_seconds.unwrap_or(DEFAULT_TOKEN_SECONDS));
    let token = Token {
        secret: hex::encode(random_bytes::<24>()),
        authority: control.secrets.of_control_planes.certificate.clone(),
    };
    let id = new_id("join");

    let mut connection = control.db().await?;
    let db = begin(&mut connection).await?;
    hosts::insert_token(&db, &id, &Sha256::digest(&token.secret), expires_at).await?;
    control.log(&db, Some(caller), "join_token.created", &id, json!({"expires_at": expires_at})).await?;
    commit(db).await?;
    Ok(JoinToken { id, token: token.encode(), expires_at })
}

pub async fn revoke_token(control: &Control, caller: &Caller, id: &str) -> Result<()> {
    let mut connection = control.db().await?;
    let db = begin(&mut connection).await?;
    if !hosts::delete_token(&db, id).await? {
        return Err(Code::NotFound.with(format!("there is no token {id:?}")));
    }
    control.log(&db, Some(caller), "join_token.revoked", id, json!({})).await?;
    commit(db).await
}

pub fn enrolment(control: &Control, host: &Host, key: &HostKey<'_>) -> Result<Enrolment> {
    let config = &control.config;
    Ok(Enrolment {
        name: host.name.clone(),
        certificate: control.secrets.certify_host(&host.id, key, control.now())?,
        signing_key: control.secrets.signing_key,
        public_url: config.public_url.clone(),
        preview_suffix: config.preview_suffix.clone(),
        database_address: config.database_address.clone(),
    })
}

/// Admits a host. The same host may do this again, with the same key.
pub async fn join(control: &Control, Join { secret, instance, name, public_key }: Join) -> Result<Joined> {
    let mut connection = control.db().await?;
    let db = begin(&mut connection).await?;
    if !hosts::is_token_valid(&db, &Sha256::digest(&secret), control.now()).await? {
        return Err(Code::Unauthorized.with("the token is unknown, revoked or expired"));
    }
    limits::filled("host_name", &name, limits::NAME_BYTES)?;
    if InstanceId::parse(instance.as_str()).is_none() || public_key.len() != HostKey::BYTES {
        return Err(Error::invalid("the host's id or its key is malformed"));
    }

    // Machines that boot from one configuration all have the same name.
    for name in [name.clone(), format!("{name}-{instance}")] {
        if hosts::insert(&db, instance.as_str(), &name, &public_key, control.now()).await? {
            control.log(&db, None, "host.joined", &name, json!({"id": instance})).await?;
            break;
        }
    }
    let Some(host) = hosts::with_key(&db, &public_key).await? else {
        let why = format!("a host with the id {instance} has joined with another key, or has been removed");
        return Err(Code::Conflict.with(format!("{why}: start this one with a new data directory")));
    };
    let definitions = definitions::since(&db, &control.vault, 0).await?;
    commit(db).await?;
    Ok(Joined { enrolment: enrolment(control, &host, &HostKey(&public_key))?, definitions })
}
