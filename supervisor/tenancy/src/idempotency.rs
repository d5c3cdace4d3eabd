//! `Idempotency-Key`: a request that is sent again gets the first reply, and creates nothing more.
//!
//! The reply is stored in the very commit that makes the creation stand. Until then only memory knows of the key, so a
//! crash or a failure leaves no claim behind, and the retry simply runs.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use mayfly_ledger::vault::Vault;
use mayfly_ledger::{Connection, Json, Time, change, rows};
use mayfly_types::{Code, Result, limits};
use mayfly_util::KeyedGuard;
use serde::Serialize;

use crate::{Caller, Tenancy};

const LIFETIME: Duration = Duration::from_secs(24 * 3600);

struct Claim {
    org: String,
    name: String,
    fingerprint: [u8; 32],
    at: Timestamp,
    vault: Vault,
    _turn: KeyedGuard,
}

/// The right to carry out a request. The default is for one that has no key.
#[derive(Clone, Default)]
pub struct IdempotencyKey(Option<Arc<Claim>>);

pub enum Attempt {
    First(IdempotencyKey),
    /// The stored reply.
    Repeat(serde_json::Value),
}

impl IdempotencyKey {
    /// Bytes that are the same for every attempt at this request, if it has a key.
    pub fn seed(&self) -> Option<[u8; 32]> {
        self.0.as_ref().map(|claim| claim.vault.fingerprint(&[claim.name.as_bytes(), &claim.fingerprint].concat()))
    }

    /// Stores the reply, sealed because it may hold a key's secret, and hands it back.
    pub fn remember<T: Serialize>(&self, db: &Connection, reply: T) -> mayfly_ledger::Result<T> {
        if let Some(Claim { org, name, fingerprint, at, vault, .. }) = self.0.as_deref() {
            let sealed = Json(vault.seal(db, name, &reply)?);
            change(db, "REPLACE INTO replies VALUES (?, ?, ?, ?, ?)", (name, org, fingerprint, sealed, Time(*at)))?;
        }
        Ok(reply)
    }

    /// What the reply is stored under.
    pub fn name(&self) -> Option<String> {
        self.0.as_ref().map(|claim| claim.name.clone())
    }

    /// For a creation that was undone after all, so that a retry runs.
    pub fn forget(db: &Connection, name: &str) -> mayfly_ledger::Result<()> {
        change(db, "DELETE FROM replies WHERE name = ?", [name]).and_then(|_| Vault::destroy_key(db, name))
    }

    /// Forgets up to `most` replies that are a day old, and tells whether there were any.
    pub fn expire(db: &Connection, now: Timestamp, most: u32) -> mayfly_ledger::Result<bool> {
        let sql = "DELETE FROM replies WHERE name IN (SELECT name FROM replies WHERE at < ? LIMIT ?) RETURNING name";
        let names: Vec<String> = rows(db, sql, (Time(now - LIFETIME), most), |row| row.get(0))?;
        names.iter().try_for_each(|name| Vault::destroy_key(db, name)).map(|()| !names.is_empty())
    }
}

impl Tenancy {
    /// Waits for an attempt with the same key that is under way. `request` is all that makes two requests the same.
    pub async fn attempt(&self, caller: &Caller, key: &str, request: &[u8]) -> Result<Attempt> {
        limits::filled("Idempotency-Key", key, limits::IDEMPOTENCY_KEY_BYTES)?;
        // A sandbox's own key must not be able to use up, or probe for, the organization's.
        let space = caller.key.sandbox.as_ref().map_or(caller.org.id.as_str(), |sandbox| sandbox.as_str());
        let name = format!("reply:{space}:{key}");
        let fingerprint = self.vault.fingerprint(request);
        let _turn = self.in_flight.lock(&name).await;
        let at = (self.clock)();
        let vault = self.vault.clone();
        let claim = Claim { org: caller.org.id.to_string(), name, fingerprint, at, vault, _turn };
        let look = move |db: &Connection| {
            let sql = "SELECT fingerprint, sealed FROM replies WHERE name = ? AND at >= ?";
            let stored = rows(db, sql, (&claim.name, Time(at - LIFETIME)), |row| {
                Ok((row.get::<_, [u8; 32]>(0)?, row.get::<_, Json<_>>(1)?))
            })?;
            match stored.first() {
                None => Ok(Attempt::First(IdempotencyKey(Some(Arc::new(claim))))),
                Some((first, Json(sealed))) if *first == fingerprint => {
                    claim.vault.open(db, &claim.name, sealed).map(Attempt::Repeat)
                }
                Some(_) => {
                    Err(Code::IdempotencyMismatch.with("this Idempotency-Key was used for a different request").into())
                }
            }
        };
        // The writer looks, because the last attempt gives up its turn a moment before its commit can be read.
        Ok(self.ledger.write_even_if_full("lookup", look).await?)
    }
}
