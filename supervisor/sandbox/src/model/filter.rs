//! Which sandboxes a caller may see, and which of those a listing shows.

use jiff::Timestamp;
use mayfly_tenancy::Caller;
use mayfly_types::{Code, Error, OrgId, Result, Sandbox, SandboxId, Status, metadata_filter};

/// Tells whether a caller may know of a sandbox. One that they may not is no different from none.
pub fn is_visible(caller: &Caller, org: &OrgId, sandbox: &Sandbox) -> bool {
    caller.org.id == *org && caller.sees(&sandbox.id, &sandbox.owner)
}

pub fn no_such_sandbox(id: &SandboxId) -> Error {
    let shortened = format!("{:.64}", id.as_str());
    Code::NotFound.with(format!("there is no sandbox {shortened:?}"))
}

/// The metadata that a sandbox must have in order to be listed.
#[derive(Clone)]
pub struct MetadataFilter(Vec<(String, String)>);

impl MetadataFilter {
    /// Reads filters of the form `KEY=VALUE`.
    pub fn parse(pairs: &[String]) -> Result<Self> {
        Ok(Self(metadata_filter(pairs)?))
    }

    pub fn matches(&self, sandbox: &Sandbox) -> bool {
        self.is_within(&sandbox.metadata)
    }

    pub fn is_within(&self, metadata: &std::collections::BTreeMap<String, String>) -> bool {
        self.0.iter().all(|(key, value)| metadata.get(key) == Some(value))
    }
}

/// One page of a listing of sandboxes, in the order of creation.
pub struct Listing {
    pub status: Option<Status>,
    pub metadata: MetadataFilter,
    /// The last sandbox of the page before.
    pub after: Option<Sandbox>,
    pub limit: usize,
}

impl Listing {
    pub fn select(&self, mut sandboxes: Vec<Sandbox>) -> Vec<Sandbox> {
        sandboxes.retain(|sandbox| self.shows(sandbox));
        sandboxes.sort_unstable_by(|one, other| position(one).cmp(&position(other)));
        sandboxes.truncate(self.limit);
        sandboxes
    }

    pub fn shows(&self, sandbox: &Sandbox) -> bool {
        let has_status = match self.status {
            Some(status) => sandbox.status == status,
            None => !matches!(sandbox.status, Status::Creating | Status::Destroyed),
        };
        // An internal sandbox is listed only while something of it has survived its end.
        let is_listed = sandbox.purpose.is_none() || sandbox.status == Status::Draining;
        let is_on_page = self.after.as_ref().is_none_or(|after| position(sandbox) > position(after));

        has_status && is_listed && is_on_page && self.metadata.matches(sandbox)
    }
}

/// Gives the key that listings are sorted by.
fn position(sandbox: &Sandbox) -> (Timestamp, &SandboxId) {
    (sandbox.created_at, &sandbox.id)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::examples::{self, at};

    fn sandbox(id: &str, second: i64, status: Status) -> Sandbox {
        Sandbox { id: id.to_owned().into(), created_at: at(second), status, ..examples::sandbox() }
    }

    fn everything() -> Listing {
        Listing { status: None, metadata: MetadataFilter(Vec::new()), after: None, limit: 100 }
    }

    fn ids(listing: Listing, sandboxes: &[Sandbox]) -> Vec<String> {
        listing.select(sandboxes.to_vec()).iter().map(|sandbox| sandbox.id.to_string()).collect()
    }

    #[test]
    fn unfinished_creates_are_listed_only_when_asked_for() {
        let all = [sandbox("a", 1, Status::Creating), sandbox("b", 2, Status::Hibernated)];

        assert_eq!(ids(everything(), &all), ["b"]);
        assert_eq!(ids(Listing { status: Some(Status::Creating), ..everything() }, &all), ["a"]);
    }

    #[test]
    fn an_internal_sandbox_is_listed_only_while_it_drains() {
        let internal = |id, status| Sandbox { purpose: Some("build_1".into()), ..sandbox(id, 1, status) };

        assert_eq!(ids(everything(), &[internal("a", Status::Running), internal("b", Status::Draining)]), ["b"]);
    }

    #[test]
    fn pages_go_by_time_and_then_by_id() {
        let all = [("d", 3), ("c", 1), ("a", 2), ("b", 1)].map(|(id, second)| sandbox(id, second, Status::Running));
        let second_page = Listing { after: Some(all[3].clone()), limit: 2, ..everything() };

        assert_eq!(ids(everything(), &all), ["b", "c", "a", "d"]);
        assert_eq!(ids(second_page, &all), ["c", "a"]);
    }

    #[test]
    fn every_metadata_filter_must_match() {
        let metadata = [("team".into(), "red".into()), ("job".into(), "1".into())].into();
        let labelled = Sandbox { metadata, ..examples::sandbox() };
        let matches = |pairs: [&str; 2]| MetadataFilter::parse(&pairs.map(String::from)).unwrap().matches(&labelled);

        assert!(matches(["team=red", "job=1"]));
        assert!(!matches(["team=red", "job=2"]));
    }
}
