//! Numbers the requests for garbage collection, so that one sweep can serve many.

use std::collections::HashMap;

use mayfly_chunks::Digest;
use mayfly_types::{ByteCount, OrgId};

/// What a sweep has found one root to hold.
#[derive(PartialEq)]
pub struct Holding {
    pub files: Vec<Digest>,
    pub held: ByteCount,
}

/// The holdings of one scope's roots, by their names.
pub type Holdings = HashMap<String, Holding>;

/// A sweep serves every request for its scope that was made before the sweep began.
#[derive(Default)]
pub struct Sweeps {
    latest_request: u64,
    served: HashMap<OrgId, u64>,
    /// The request of each reference whose release is waiting for a sweep, so that a retry does not start afresh.
    awaited: HashMap<String, u64>,
}

impl Sweeps {
    pub fn request(&mut self) -> u64 {
        self.latest_request += 1;
        self.latest_request
    }

    /// Gives the same request for a reference until [`Self::forget`] is called.
    pub fn request_for(&mut self, reference: &str) -> u64 {
        let fresh = self.request();
        *self.awaited.entry(reference.to_owned()).or_insert(fresh)
    }

    pub fn forget(&mut self, reference: &str) {
        self.awaited.remove(reference);
    }

    pub fn latest_request(&self) -> u64 {
        self.latest_request
    }

    /// Notes a sweep that began when `latest_request` was the latest.
    pub fn mark_served(&mut self, scope: OrgId, latest_request: u64) {
        self.served.insert(scope, latest_request);
    }

    pub fn is_served(&self, scope: &OrgId, request: u64) -> bool {
        self.served.get(scope) >= Some(&request)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_serves_only_earlier_requests_for_its_own_scope() {
        let org = OrgId::generate();
        let mut sweeps = Sweeps::default();
        let earlier = sweeps.request_for("snapshot");
        let began_at = sweeps.latest_request();
        let later = sweeps.request();
        sweeps.mark_served(org.clone(), began_at);

        assert!(sweeps.is_served(&org, earlier));
        assert!(!sweeps.is_served(&org, later));
        assert!(!sweeps.is_served(&OrgId::system(), earlier));
        assert_eq!(sweeps.request_for("snapshot"), earlier);
        sweeps.forget("snapshot");
        assert!(sweeps.request_for("snapshot") > later);
    }
}
