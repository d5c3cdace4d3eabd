//! OAuth for MCP clients: the holder of an API key lets a client act with it, and the client never sees the key.
//!
//! A client's id is its registration, signed, so registering stores nothing. A code or a refresh token is replaced as it is
//! used. If the last one comes back later, somebody has a copy, and the grant ends.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jiff::Timestamp;
use mayfly_ledger::{Connection, Json, Time, change, rows};
use mayfly_types::{Code, Error, KeyId, Result, limits, new_id, new_secret};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::events::Act;
use crate::{Caller, Tenancy};

const CODE_LIFE: Duration = Duration::from_secs(300);
pub const ACCESS_LIFE: Duration = Duration::from_secs(3600);
/// From the last refresh.
const GRANT_LIFE: Duration = Duration::from_secs(30 * 24 * 3600);
/// For a client whose windows refresh together, or whose reply was lost.
const REPEAT_GRACE: Duration = Duration::from_secs(30);
const TOKENS_PER_GRANT: usize = 8;
const GRANTS_PER_KEY: u32 = 256;
const MAX_CLIENT_BYTES: usize = 4096;
const KIND: &str = "oauth";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Client {
    pub name: String,
    pub redirect_uris: Vec<String>,
}

/// What a client shows for tokens.
pub enum Proof {
    Code { code: String, verifier: String, redirect_uri: Option<String> },
    Refresh(String),
}

pub struct Tokens {
    pub access: String,
    pub refresh: String,
}

/// Its secrets are there only as digests.
#[derive(Serialize, Deserialize)]
struct Grant {
    key: KeyId,
    client: String,
    /// The code, and after that the refresh tokens: several, if a client has asked twice at once.
    next: Vec<String>,
    /// The last one that was used, and until when that may be repeated.
    used: Option<(String, Timestamp)>,
    /// Until its code has been used: the PKCE challenge, and where the code went.
    challenge: Option<(String, String)>,
    access: Vec<(String, Timestamp)>,
}

fn digest(text: &str) -> String {
    URL_SAFE_NO_PAD.encode(Sha256::digest(text))
}

fn token_of(grant: &str) -> String {
    format!("{grant}.{}", new_secret())
}

fn find(db: &Connection, token: &str, now: Timestamp) -> mayfly_ledger::Result<Option<(String, Grant)>> {
    let sql = "SELECT record FROM oauth_grants WHERE id = ? AND expires_at > ?";
    let id = token.split('.').next().unwrap_or_default();
    Ok(rows(db, sql, (id, Time(now)), |row| row.get(0))?.pop().map(|Json(grant)| (id.to_owned(), grant)))
}

fn save(db: &Connection, id: &str, grant: &Grant, until: Timestamp) -> mayfly_ledger::Result<()> {
    change(db, "REPLACE INTO oauth_grants VALUES (?, ?, ?, ?)", (id, grant.key.as_str(), Json(grant), Time(until)))
        .map(drop)
}

impl Tenancy {
    fn sign(&self, registration: &str) -> String {
        let tag = self.vault.fingerprint(format!("oauth client {registration}").as_bytes());
        format!("{registration}.{}", URL_SAFE_NO_PAD.encode(&tag[..18]))
    }

    pub fn client_id(&self, client: &Client) -> Result<String> {
        let id = self.sign(&URL_SAFE_NO_PAD.encode(json!(client).to_string()));
        limits::at_most("the registration", id.len(), MAX_CLIENT_BYTES, "bytes").map(|()| id)
    }

    pub fn client(&self, id: &str) -> Option<Client> {
        let registration =
            id.split('.').next().filter(|registration| digest(&self.sign(registration)) == digest(id))?;
        serde_json::from_slice(&URL_SAFE_NO_PAD.decode(registration).ok()?).ok()
    }

    /// Gives the code.
    pub async fn authorize(
        &self,
        caller: &Caller,
        client_id: &str,
        challenge: String,
        redirect_uri: String,
    ) -> Result<String> {
        let client = self.client(client_id).ok_or_else(|| Error::invalid("the client is not registered"))?;
        let id = new_id(KIND);
        let act = Act::by(caller, (self.clock)());
        let code = token_of(&id);
        let key = caller.key.id.clone();
        let challenge = Some((challenge, redirect_uri));
        let grant = Grant {
            key,
            client: digest(client_id),
            next: vec![digest(&code)],
            used: None,
            challenge,
            access: Vec::new(),
        };
        let insert = move |db: &Connection| {
            let forget = "DELETE FROM oauth_grants WHERE expires_at <= ? OR id IN
                          (SELECT id FROM oauth_grants WHERE key = ? ORDER BY expires_at DESC LIMIT -1 OFFSET ?)";
            change(db, forget, (Time(act.at), grant.key.as_str(), GRANTS_PER_KEY - 1))?;
            act.record(db, "key.delegated", grant.key.as_str(), json!({"client": client.name}))?;
            save(db, &id, &grant, act.at + CODE_LIFE)
        };
        self.ledger.write("oauth", insert).await?;
        Ok(code)
    }

    pub async fn exchange(&self, client_id: &str, proof: Proof) -> Result<Tokens> {
        let client = digest(client_id);
        let now = (self.clock)();
        let (Proof::Code { code: shown, .. } | Proof::Refresh(shown)) = &proof;
        let shown = shown.clone();
        let look = move |db: &Connection| find(db, &shown, now).map(|found| (found, digest(&shown)));
        let refusal = || Code::Unauthorized.with("the code or token is unknown, has expired, or has been used");
        let (_, grant) = self.ledger.read(look.clone()).await?.0.ok_or_else(refusal)?;
        self.caller(grant.key).await?;
        let rotate = move |db: &Connection| {
            let (Some((id, mut grant)), shown) = look(db)? else { return Ok(None) };
            let repeat = grant.used.as_ref().filter(|(used, _)| *used == shown).map(|(_, until)| *until > now);
            if grant.client != client || (repeat.is_none() && !grant.next.contains(&shown)) {
                return Ok(None);
            }
            let is_proven = match (&proof, &grant.challenge) {
                (Proof::Code { verifier, redirect_uri, .. }, Some((challenge, sent_to))) => {
                    digest(verifier) == *challenge && redirect_uri.as_ref().is_none_or(|uri| uri == sent_to)
                }
                (Proof::Refresh(_), None) => true,
                _ => false,
            };
            if !is_proven || repeat == Some(false) {
                return change(db, "DELETE FROM oauth_grants WHERE id = ?", [id]).map(|_| None);
            }
            let tokens = Tokens { access: token_of(&id), refresh: token_of(&id) };
            if repeat.is_none() {
                let grace = if grant.challenge.take().is_some() { Duration::ZERO } else { REPEAT_GRACE };
                grant.next = Vec::new();
                grant.used = Some((shown, now + grace));
            }
            grant.next.insert(0, digest(&tokens.refresh));
            grant.access.insert(0, (digest(&tokens.access), now + ACCESS_LIFE));
            grant.next.truncate(TOKENS_PER_GRANT);
            grant.access.truncate(TOKENS_PER_GRANT);
            save(db, &id, &grant, now + GRANT_LIFE).map(|()| Some(tokens))
        };
        self.ledger.write("oauth", rotate).await?.ok_or_else(refusal)
    }

    /// Takes an API key, or an access token. Only the MCP server does.
    pub async fn authenticate_client(&self, secret: &str) -> Result<Caller> {
        if !secret.starts_with(KIND) {
            return self.authenticate(secret).await;
        }
        let token = secret.to_owned();
        let shown = digest(secret);
        let now = (self.clock)();
        let grant = self.ledger.read(move |db| find(db, &token, now)).await?.map(|(_, grant)| grant);
        let grant = grant.filter(|grant| grant.access.iter().any(|(known, until)| *known == shown && *until > now));
        self.caller(grant.ok_or_else(|| Code::Unauthorized.with("the access token is unknown, or has expired"))?.key)
            .await
    }
}
