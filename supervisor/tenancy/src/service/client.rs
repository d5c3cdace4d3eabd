//! Tells a client's connection whom it serves, so that it can be counted, and closed when its key ends.
//!
//! The connection is found through its task. So every front door that checks a key reports it here, and none can forget.

use std::sync::Arc;

use mayfly_types::{OrgId, Result, SandboxId};

use crate::model::caller::Caller;

/// A share without which a request would have been refused.
#[derive(Clone, PartialEq)]
pub struct UsedShare {
    pub thing: String,
    pub person: String,
}

/// The connection on which a request has come. It may refuse the request.
pub trait ClientConnection: Send + Sync {
    /// The request has shown a valid key.
    fn admit_caller(&self, caller: &Caller) -> Result<()>;

    /// The request is for a preview of this organization's that is public, or that a link opens.
    fn admit_visitor(&self, org: &OrgId) -> Result<()>;

    /// The client has shown the password of one of this organization's databases.
    fn admit_database_client(&self, org: &OrgId) -> Result<()>;

    /// The request may go on only while this share lasts.
    fn depend_on(&self, share: UsedShare);
}

tokio::task_local! {
    static CONNECTION: Arc<dyn ClientConnection>;
}

/// Runs the work that serves a connection's requests.
pub async fn serve<T>(connection: Arc<dyn ClientConnection>, work: impl Future<Output = T>) -> T {
    CONNECTION.scope(connection, work).await
}

/// The supervisor's own work, such as a schedule's, has no connection, and is never refused.
pub(crate) fn admit_caller(caller: &Caller) -> Result<()> {
    CONNECTION.try_with(|connection| connection.admit_caller(caller)).unwrap_or(Ok(()))
}

/// Counts the present request as a visit to one of an organization's previews.
pub fn admit_visitor(org: &OrgId) -> Result<()> {
    CONNECTION.try_with(|connection| connection.admit_visitor(org)).unwrap_or(Ok(()))
}

/// Counts the present connection as one to an organization's databases.
pub fn admit_database_client(org: &OrgId) -> Result<()> {
    CONNECTION.try_with(|connection| connection.admit_database_client(org)).unwrap_or(Ok(()))
}

/// Has the present request end with the caller's share of a sandbox, if that is what has let them in.
pub fn note_entry(caller: &Caller, sandbox: &SandboxId, owner: &str) {
    if caller.may_own(owner) {
        return;
    }
    if let Ok(connection) = CONNECTION.try_with(Arc::clone) {
        connection.depend_on(UsedShare { thing: sandbox.to_string(), person: caller.name() });
    }
}
