//! OAuth for MCP clients: the holder of an API key lets a client act with it, and the client never sees the key.
//!
//! A client's id is its registration, signed, so registering stores nothing.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jiff::Timestamp;
use mayfly_ledger::Connection;
use mayfly_types::{Code, Error, Result, limits, new_id};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::db::grants;
use crate::model::caller::Caller;
use crate::model::grant::{Challenge, Exchange, Grant, Proof, Tokens, digest, grant_id_of, new_token};
use crate::service::events::Act;
use crate::service::tenancy::Tenancy;

const CODE_LIFE: Duration = Duration::from_secs(300);
/// How long a grant lasts after its last refresh.
const GRANT_LIFE: Duration = Duration::from_secs(30 * 24 * 3600);
const GRANTS_PER_KEY: u32 = 256;
const MAX_CLIENT_ID_BYTES: usize = 4096;
const SIGNATURE_BYTES: usize = 18;
/// The start of every grant's id, and so of every token.
const GRANT_PREFIX: &str = "oauth";

/// A client's registration.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Client {
    pub name: String,
    pub redirect_uris: Vec<String>,
}

impl Tenancy {
    fn sign(&self, registration: &str) -> String {
        let tag = self.vault.fingerprint(format!("oauth client {registration}").as_bytes());
        format!("{registration}.{}", URL_SAFE_NO_PAD.encode(&tag[..SIGNATURE_BYTES]))
    }

    /// Registers a client, and gives its id.
    pub fn client_id(&self, client: &Client) -> Result<String> {
        let registration = URL_SAFE_NO_PAD.encode(json!(client).to_string());
        let id = self.sign(&registration);
        limits::at_most("the registration", id.len(), MAX_CLIENT_ID_BYTES, "bytes")?;
        Ok(id)
    }

    /// Gives the registration in a client's id, if this supervisor signed it.
    pub fn client(&self, id: &str) -> Option<Client> {
        let registration = id.split('.').next()?;
        // Comparing digests takes a time that says nothing of the signature.
        if digest(&self.sign(registration)) != digest(id) {
            return None;
        }
        let json = URL_SAFE_NO_PAD.decode(registration).ok()?;
        serde_json::from_slice(&json).ok()
    }

    /// Lets a client act with the caller's key, and gives the code that the client exchanges for tokens.
    pub async fn authorize(
        &self,
        caller: &Caller,
        client_id: &str,
        challenge: String,
        redirect_uri: String,
    ) -> Result<String> {
        let client = self.client(client_id).ok_or_else(|| Error::invalid("the client is not registered"))?;
        let act = Act::by(caller, self.now());
        let id = new_id(GRANT_PREFIX);
        let code = new_token(&id);
        let challenge = Challenge { verifier_digest: challenge, redirect_uri };
        let grant = Grant::new(id, caller.key.id.clone(), client_id, &code, challenge);
        let insert = move |db: &Connection| {
            grants::prune(db, &grant.key, GRANTS_PER_KEY - 1, act.at)?;
            act.record(db, "key.delegated", grant.key.as_str(), json!({"client": client.name}))?;
            grants::save(db, &grant, act.at + CODE_LIFE)
        };
        self.ledger.write("oauth", insert).await?;
        Ok(code)
    }

    /// Gives new tokens for a code or a refresh token, while the key behind it is valid.
    pub async fn exchange(&self, client_id: &str, proof: Proof) -> Result<Tokens> {
        let refusal = || Code::Unauthorized.with("the code or token is unknown, has expired, or has been used");
        let now = self.now();
        let Grant { id, key, .. } = self.grant_of(proof.secret(), now).await?.ok_or_else(refusal)?;
        self.caller(key).await?;

        let client_id = client_id.to_owned();
        // A refusal is no error here, since the end of a compromised grant must commit.
        let rotate = move |db: &Connection| {
            let Some(mut grant) = grants::find(db, &id, now)? else { return Ok(None) };
            match grant.exchange(&client_id, &proof, now) {
                Exchange::Issued(tokens) => {
                    grants::save(db, &grant, now + GRANT_LIFE)?;
                    Ok(Some(tokens))
                }
                Exchange::Compromised => {
                    grants::delete(db, &id)?;
                    Ok(None)
                }
                Exchange::Unknown => Ok(None),
            }
        };
        let tokens = self.ledger.write("oauth", rotate).await?;
        tokens.ok_or_else(refusal)
    }

    /// Finds the caller that an API key or an access token stands for. Only the MCP server takes access tokens.
    pub async fn authenticate_client(&self, secret: &str) -> Result<Caller> {
        if !secret.starts_with(GRANT_PREFIX) {
            return self.authenticate(secret).await;
        }
        let now = self.now();
        match self.grant_of(secret, now).await? {
            Some(grant) if grant.accepts(secret, now) => self.caller(grant.key).await,
            _ => Err(Code::Unauthorized.with("the access token is unknown, or has expired")),
        }
    }

    /// Finds the grant that a token names, without checking the token.
    async fn grant_of(&self, token: &str, now: Timestamp) -> Result<Option<Grant>> {
        let id = grant_id_of(token).to_owned();
        Ok(self.ledger.read(move |db| grants::find(db, &id, now)).await?)
    }
}
