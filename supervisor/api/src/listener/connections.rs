//! Shares the listener's connections among organizations, so that no client can use them up.
//!
//! While a connection carries a request with a key, it counts against the share of that key's organization. At other
//! times it is **unclaimed**. When there are too many of those, one is closed, so a new client is always accepted.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use mayfly_tenancy::client::{ClientConnection, UsedShare};
use mayfly_tenancy::{Caller, Need, Tenancy};
use mayfly_types::{Code, Key, OrgId, Result};
use mayfly_util::{Share, Shares, lock};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

/// The most requests with keys that are under way at once. One organization alone may have half.
const MAX_CLAIMED: u64 = 16_384;
/// A request that ends its own key, or that a key's end interrupts, has this long to send its reply.
const REPLY_GRACE: Duration = Duration::from_secs(2);

/// The unclaimed connections of each address, by when they became so.
#[derive(Default)]
struct Unclaimed {
    by_peer: HashMap<IpAddr, BTreeMap<u64, CancellationToken>>,
    count: u64,
    last_number: u64,
}

impl Unclaimed {
    fn add(&mut self, peer: IpAddr, close: CancellationToken) -> u64 {
        self.last_number += 1;
        self.count += 1;
        self.by_peer.entry(peer).or_default().insert(self.last_number, close);
        self.last_number
    }

    fn remove(&mut self, peer: IpAddr, number: u64) -> Option<CancellationToken> {
        let of_peer = self.by_peer.get_mut(&peer)?;
        let close = of_peer.remove(&number)?;
        if of_peer.is_empty() {
            self.by_peer.remove(&peer);
        }
        self.count -= 1;
        Some(close)
    }

    /// Closes the oldest connection of the address that has the most.
    fn close_one(&mut self) {
        let fullest = self.by_peer.iter().max_by_key(|(_, connections)| connections.len());
        let oldest = fullest.and_then(|(peer, connections)| Some((*peer, *connections.keys().next()?)));
        if let Some(close) = oldest.and_then(|(peer, number)| self.remove(peer, number)) {
            close.cancel();
        }
    }
}

/// All of one listener's connections.
pub struct Connections {
    most_claimed: u64,
    most_unclaimed: u64,
    shares: Shares,
    unclaimed: Mutex<Unclaimed>,
}

impl Connections {
    /// Sizes the table for a process that may have `descriptors`, and leaves over a third of those to its sandboxes.
    pub fn new(descriptors: u64) -> Arc<Self> {
        let most_claimed = MAX_CLAIMED.min(descriptors / 2);
        let unclaimed = Mutex::default();
        Arc::new(Self { most_claimed, most_unclaimed: most_claimed / 4, shares: Shares::default(), unclaimed })
    }

    pub fn accept(self: &Arc<Self>, peer: IpAddr) -> Arc<Connection> {
        let connection = Connection {
            all: self.clone(),
            peer,
            standing: Mutex::new(Standing::Operator),
            keys: watch::Sender::default(),
            used_shares: watch::Sender::default(),
            close: CancellationToken::new(),
        };
        connection.unclaim();
        Arc::new(connection)
    }

    /// Frees a descriptor, if any connection is unclaimed.
    pub fn close_one(&self) {
        lock(&self.unclaimed).close_one();
    }
}

enum Standing {
    /// It has this number among the unclaimed connections.
    Unclaimed(u64),
    Claimed {
        _share: Share,
    },
    /// It carries an operator's request, which no other client's use can refuse.
    Operator,
}

/// One client's connection, as far as it is counted.
pub struct Connection {
    all: Arc<Connections>,
    peer: IpAddr,
    standing: Mutex<Standing>,
    /// The keys that the request under way has shown.
    keys: watch::Sender<Vec<Key>>,
    /// The shares by which the request under way has entered sandboxes.
    used_shares: watch::Sender<Vec<UsedShare>>,
    close: CancellationToken,
}

impl Connection {
    /// Notes that the connection carries no request with a key, and makes it the newest of those that do not.
    pub fn unclaim(&self) {
        self.keys.send_if_modified(|keys| !std::mem::take(keys).is_empty());
        self.used_shares.send_if_modified(|shares| !std::mem::take(shares).is_empty());
        let mut unclaimed = lock(&self.all.unclaimed);
        let number = unclaimed.add(self.peer, self.close.clone());
        self.set_standing(&mut unclaimed, Standing::Unclaimed(number));
        if unclaimed.count > self.all.most_unclaimed {
            unclaimed.close_one();
        }
    }

    fn set_standing(&self, unclaimed: &mut Unclaimed, standing: Standing) {
        if let Standing::Unclaimed(number) = std::mem::replace(&mut *lock(&self.standing), standing) {
            unclaimed.remove(self.peer, number);
        }
    }

    fn is_unclaimed(&self) -> bool {
        matches!(*lock(&self.standing), Standing::Unclaimed(_))
    }

    /// Counts the connection against the share of `party`, unless its request has been counted already.
    fn claim(&self, party: &OrgId) -> Result<()> {
        if !self.is_unclaimed() {
            return Ok(());
        }
        let mut share = self.all.shares.begin(party);
        if !share.grow(1, self.all.most_claimed) {
            return Err(
                Code::TooManyCalls.with("the organization has its whole share of the host's connections in use")
            );
        }
        self.set_standing(&mut lock(&self.all.unclaimed), Standing::Claimed { _share: share });
        Ok(())
    }

    /// Completes when the connection must be closed, to make room or because a key or a share of its request has ended.
    pub async fn must_close(&self, tenancy: &Tenancy) {
        let mut keys = self.keys.subscribe();
        let mut used_shares = self.used_shares.subscribe();
        loop {
            let mut endings = FuturesUnordered::new();
            for key in keys.borrow_and_update().iter() {
                endings.push(tenancy.key_ended(key).map(drop).boxed());
            }
            for share in used_shares.borrow_and_update().iter() {
                endings.push(tenancy.share_ended(share.clone()).boxed());
            }
            let access_ended = async {
                if endings.next().await.is_none() {
                    std::future::pending::<()>().await;
                }
                tokio::time::sleep(REPLY_GRACE).await;
            };
            tokio::select! {
                () = self.close.cancelled() => return,
                () = access_ended => return,
                Ok(()) = keys.changed() => {}
                Ok(()) = used_shares.changed() => {}
            }
        }
    }
}

impl ClientConnection for Connection {
    fn admit_caller(&self, caller: &Caller) -> Result<()> {
        if caller.require(Need::Operate).is_err() {
            self.claim(&caller.org.id)?;
        } else if self.is_unclaimed() {
            self.set_standing(&mut lock(&self.all.unclaimed), Standing::Operator);
        }
        let is_new = self.keys.borrow().iter().all(|key| key.id != caller.key.id);
        if is_new {
            self.keys.send_modify(|keys| keys.push(caller.key.clone()));
        }
        Ok(())
    }

    /// Visitors have a share apart, so that they cannot lock out the organization's own keys.
    fn admit_visitor(&self, org: &OrgId) -> Result<()> {
        self.claim(&format!("visitors of {org}").into())
    }

    fn admit_database_client(&self, org: &OrgId) -> Result<()> {
        self.claim(&format!("databases of {org}").into())
    }

    fn depend_on(&self, share: UsedShare) {
        let is_new = !self.used_shares.borrow().contains(&share);
        if is_new {
            self.used_shares.send_modify(|shares| shares.push(share));
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.set_standing(&mut lock(&self.all.unclaimed), Standing::Operator);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_that_leaks_connections_loses_its_own_oldest() {
        let all = Connections::new(32);
        let patient = all.accept([10, 0, 0, 1].into());
        let leaked = [(); 5].map(|()| all.accept([10, 0, 0, 2].into()));

        assert!(!patient.close.is_cancelled());
        assert_eq!(leaked.each_ref().map(|one| one.close.is_cancelled()), [true, true, false, false, false]);
        drop((patient, leaked));
        assert_eq!(lock(&all.unclaimed).count, 0);
    }

    #[test]
    fn a_claimed_connection_is_never_closed_for_room_and_counts_until_its_request_ends() {
        let all = Connections::new(32);
        let org = OrgId::generate();
        let claim = || {
            let connection = all.accept([10, 0, 0, 1].into());
            connection.claim(&org).map(|()| connection)
        };

        let claimed: Vec<_> = std::iter::from_fn(|| claim().ok()).collect();
        assert_eq!(claimed.len(), 8);
        assert!(claimed.iter().all(|one| !one.close.is_cancelled()));
        claimed[0].unclaim();
        assert!(claim().is_ok());
    }
}
