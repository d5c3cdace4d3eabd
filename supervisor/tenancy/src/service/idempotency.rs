//! `Idempotency-Key`: a request that is sent again gets the first reply, and creates nothing more.
//!
//! The reply is stored in the very commit that makes the creation stand. Until then only memory knows of the key, so a
//! crash or a failure leaves no claim behind, and the retry simply runs.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use mayfly_ledger::Connection;
use mayfly_ledger::vault::Vault;
use mayfly_types::{Code, OrgId, Result, limits};
use mayfly_util::KeyedGuard;
use serde::Serialize;

use crate::db::replies::{self, Reply};
use crate::model::caller::Caller;
use crate::service::tenancy::Tenancy;

/// How long a reply is remembered.
const LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// One attempt's hold on an idempotency key.
struct Claim {
    org: OrgId,
    name: String,
    fingerprint: [u8; 32],
    at: Timestamp,
    vault: Vault,
    _in_flight: KeyedGuard,
}

/// The right to carry out a request. The default is for a request that has no key.
#[derive(Clone, Default)]
pub struct IdempotencyKey(Option<Arc<Claim>>);

pub enum Attempt {
    First(IdempotencyKey),
    /// The request has been answered before, with this reply.
    Repeat(serde_json::Value),
}

impl Claim {
    fn look_up(self, db: &Connection) -> mayfly_ledger::Result<Attempt> {
        let Some(reply) = replies::find(db, &self.name, self.at - LIFETIME)? else {
            return Ok(Attempt::First(IdempotencyKey(Some(Arc::new(self)))));
        };
        if reply.fingerprint != self.fingerprint {
            return Err(Code::IdempotencyMismatch.with("this Idempotency-Key was used for a different request").into());
        }
        let body = self.vault.open(db, &self.name, &reply.body)?;
        Ok(Attempt::Repeat(body))
    }
}

impl IdempotencyKey {
    /// Gives bytes that are the same for every attempt at this request, if it has a key.
    pub fn seed(&self) -> Option<[u8; 32]> {
        let claim = self.0.as_ref()?;
        let request = [claim.name.as_bytes(), &claim.fingerprint].concat();
        Some(claim.vault.fingerprint(&request))
    }

    /// Stores the reply, sealed because it may hold a key's secret, and hands it back.
    pub fn remember<T: Serialize>(&self, db: &Connection, reply: T) -> mayfly_ledger::Result<T> {
        if let Some(claim) = &self.0 {
            let body = claim.vault.seal(db, &claim.name, &reply)?;
            replies::save(db, &claim.name, &claim.org, Reply { fingerprint: claim.fingerprint, body }, claim.at)?;
        }
        Ok(reply)
    }

    /// Gives the name that the reply is stored under.
    pub fn name(&self) -> Option<String> {
        self.0.as_ref().map(|claim| claim.name.clone())
    }

    /// Forgets the reply for a creation that was undone after all, so that a retry runs.
    pub fn forget(db: &Connection, name: &str) -> mayfly_ledger::Result<()> {
        replies::delete(db, name)?;
        Vault::destroy_key(db, name)
    }

    /// Forgets up to `most` replies that are a day old, and tells whether there were any.
    pub fn expire(db: &Connection, now: Timestamp, most: u32) -> mayfly_ledger::Result<bool> {
        let names = replies::delete_before(db, now - LIFETIME, most)?;
        for name in &names {
            Vault::destroy_key(db, name)?;
        }
        Ok(!names.is_empty())
    }
}

impl Tenancy {
    /// Begins an attempt at a request, after any attempt with the same key that is under way has ended. `request` is
    /// all that makes two requests the same.
    pub async fn attempt(&self, caller: &Caller, key: &str, request: &[u8]) -> Result<Attempt> {
        limits::filled("Idempotency-Key", key, limits::IDEMPOTENCY_KEY_BYTES)?;
        let namespace = caller.idempotency_namespace();
        let name = format!("reply:{namespace}:{key}");
        let fingerprint = self.vault.fingerprint(request);
        let in_flight = self.in_flight.lock(&name).await;
        let claim = Claim {
            org: caller.org.id.clone(),
            name,
            fingerprint,
            at: self.now(),
            vault: self.vault.clone(),
            _in_flight: in_flight,
        };
        // The writer does the looking, because the last attempt unlocks the key just before its commit can be read.
        Ok(self.ledger.write_even_if_full("lookup", move |db| claim.look_up(db)).await?)
    }
}
