//! The way from a host to its control planes, and the claims that it holds there.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use axum::Router;
use axum::extract::Request;
use axum::http::HeaderValue;
use axum::response::{IntoResponse, Response};
use mayfly_api::Vouched;
use mayfly_api::reply::Failure;
use mayfly_sandbox::{Claim, Fleet, HeldClaim, StoredElsewhere};
use mayfly_types::{Code, Error, KeyId, OrgId, Result};
use mayfly_util::lock;
use tokio::sync::Notify;

use crate::protocol::VOUCHED_HEADER;
use crate::protocol::calls::{Call, ClaimVolume, Claims, Enrolment, MakeClaim, StorageNote};
use crate::transport::peer::Peer;
use crate::transport::tls::Identity;

/// How long a note about other hosts' storage is kept. The request that it came with has ended by then.
const NOTE_LIFE: Duration = Duration::from_secs(3600);

#[derive(Default)]
struct Held {
    next: i64,
    /// Each claim by its number. One that the control planes have yet to be told of has its terms.
    by_number: BTreeMap<i64, Option<Claim>>,
    has_news: bool,
}

/// The claims that this supervisor holds.
#[derive(Default)]
pub struct ClaimBook {
    held: Mutex<Held>,
    /// This is notified when the control planes have something to learn.
    pub changed: Notify,
}

struct Guard {
    book: Arc<ClaimBook>,
    number: i64,
}

impl Drop for Guard {
    fn drop(&mut self) {
        let mut held = lock(&self.book.held);
        held.by_number.remove(&self.number);
        held.has_news = true;
        self.book.changed.notify_one();
    }
}

impl ClaimBook {
    fn add(self: &Arc<Self>, untold: Option<Claim>) -> Guard {
        let mut held = lock(&self.held);
        let number = held.next;
        held.next += 1;
        held.by_number.insert(number, untold);
        Guard { book: self.clone(), number }
    }

    pub fn has_news(&self) -> bool {
        lock(&self.held).has_news
    }

    /// Lists the claims for an exchange.
    pub fn list(&self, session: i64) -> Claims {
        let mut held = lock(&self.held);
        held.has_news = false;
        let untold = |(number, claim): (&i64, &Option<Claim>)| {
            Some(MakeClaim { session, number: *number, claim: claim.clone()? })
        };
        Claims {
            next: held.next,
            held: held.by_number.keys().copied().collect(),
            adopted: held.by_number.iter().filter_map(untold).collect(),
        }
    }

    /// Notes that the control planes know of every claim with a number below `next`.
    pub fn mark_told(&self, next: i64) {
        for (_, untold) in lock(&self.held).by_number.range_mut(..next) {
            *untold = None;
        }
    }
}

/// A host that has joined a fleet, as it is before its sandboxes have been adopted.
pub struct Link {
    pub enrolment: Enrolment,
    pub(crate) identity: Arc<Identity>,
    /// The certificate that signs those of the control planes.
    pub(crate) authority: Vec<u8>,
    pub(crate) control: Peer,
    pub(crate) session: i64,
    pub(crate) claims: Arc<ClaimBook>,
    pub(crate) storage_notes: Mutex<HashMap<KeyId, (Instant, StoredElsewhere)>>,
}

impl Link {
    pub(crate) fn note_storage(&self, note: StorageNote) {
        let mut notes = lock(&self.storage_notes);
        notes.retain(|_, (at, _)| at.elapsed() < NOTE_LIFE);
        notes.insert(note.key, (Instant::now(), note.stored));
    }

    /// Gives the whole fleet's API, for requests whose caller this host has checked.
    pub fn api(&self) -> Router {
        let control = self.control.clone();
        let pass_on = async move |mut request: Request| -> Result<Response> {
            let vouched = request.extensions().get::<Vouched>().cloned();
            let Vouched(caller) = vouched.ok_or_else(|| Error::internal("the request has lost its caller"))?;
            let key = HeaderValue::try_from(caller.key.id.as_str()).map_err(Error::internal)?;
            request.headers_mut().insert(VOUCHED_HEADER, key);
            control.send(request).await
        };
        Router::new().fallback(async move |request| pass_on(request).await.map_err(Failure).into_response())
    }
}

impl Link {
    /// Refuses unless a frozen volume is still this host's. It stays so while the claim is held.
    pub(crate) async fn claim_volume(&self, org: OrgId, id: String) -> Result<HeldClaim> {
        self.claim_by(Claim { org, subject: id, machine: None, budget: None, once: None }, ClaimVolume).await
    }

    async fn claim_by<C: Call<Reply = ()>>(&self, claim: Claim, call_of: fn(MakeClaim) -> C) -> Result<HeldClaim> {
        // The number comes first, so that the next exchange ends a claim whose reply was lost.
        let guard = self.claims.add(None);
        match self.control.call(&call_of(MakeClaim { session: self.session, number: guard.number, claim })).await {
            Ok(()) => Ok(Box::new(guard)),
            Err(error) if error.code == Code::NoAnswer => {
                Err(Code::NotReady.with("the fleet's control planes do not answer"))
            }
            Err(error) => Err(error),
        }
    }
}

#[async_trait]
impl Fleet for Link {
    fn host_name(&self) -> &str {
        &self.enrolment.name
    }

    async fn claim(&self, claim: Claim) -> Result<HeldClaim> {
        self.claim_by(claim, |call| call).await
    }

    fn adopt(&self, claim: Claim) -> HeldClaim {
        Box::new(self.claims.add(Some(claim)))
    }

    fn stored_elsewhere(&self, key: &KeyId) -> StoredElsewhere {
        lock(&self.storage_notes).get(key).map(|(_, stored)| *stored).unwrap_or_default()
    }
}
