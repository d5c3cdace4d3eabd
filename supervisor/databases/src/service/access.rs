//! Decides who may connect, and as which role.

use std::sync::Arc;

use mayfly_ledger::Connection;
use mayfly_tenancy::Tenancy;
use mayfly_types::{Code, Error, OrgId, Result, SandboxId};

use crate::awake::entry::Session;
use crate::db::{databases, roles};
use crate::model::record::{Credentials, State};
use crate::model::scram::Verifier;
use crate::service::databases::Databases;

/// The user in a URL that leads each sandbox to its own role.
const ANY_SANDBOX_USER: &str = "sandbox";

/// A client that has been let in.
pub struct Admission {
    pub database: String,
    pub role: String,
    pub session: Session,
}

/// What checks the password of a database's owner.
pub struct Login {
    pub org: OrgId,
    pub verifier: Verifier,
    has_removed_owner: bool,
}

pub fn wrong_password(user: &str) -> Error {
    Code::Unauthorized.with(format!("password authentication failed for user \"{user:.64}\""))
}

impl Databases {
    /// Finds what checks a user's password. The only users that have one are named as their databases are.
    pub(crate) async fn login(&self, user: &str) -> Result<Option<Login>> {
        let vault = self.vault.clone();
        let id = user.to_owned();
        let read = move |db: &Connection| {
            let Some(record) = databases::by_id(db, &id)?.filter(|record| record.state == State::Ready) else {
                return Ok(None);
            };
            let Credentials { verifier, .. } = vault.open(db, &id, &record.credentials)?;
            let has_removed_owner = Tenancy::is_removed(db, &record.org, &record.owner)?;
            Ok(Some(Login { org: record.org, verifier, has_removed_owner }))
        };
        Ok(self.ledger.read(read).await?)
    }

    /// Lets in a client that has satisfied this verifier.
    pub(crate) async fn admit_owner(&self, user: &str, satisfied: &Verifier) -> Result<Admission> {
        // The session opens first, so that whatever ends the access after the check below also closes it.
        let session = self.servers.entry(user).open_session(user)?;
        let login = self.login(user).await?.filter(|login| login.verifier == *satisfied);
        let login = login.ok_or_else(|| wrong_password(user))?;
        if login.has_removed_owner {
            return Err(Code::Forbidden.with("the database's owner has been removed: give it another `owner`"));
        }
        mayfly_tenancy::client::admit_database_client(&login.org)?;
        Ok(Admission { database: user.into(), role: user.into(), session })
    }

    /// Lets in a sandbox that has called its gateway. It needs no password, since the gateway knows who it is.
    pub(crate) async fn admit_sandbox(&self, sandbox: &SandboxId, user: &str) -> Result<Admission> {
        let id = sandbox.clone();
        let role = self.ledger.read(move |db| roles::of_sandbox(db, &id)).await?;
        let role = role.ok_or_else(|| Code::Forbidden.with("this sandbox was not created with a `database`"))?;
        let is_inherited = role.ancestors.iter().any(|ancestor| ancestor.as_str() == user);
        if user != sandbox.as_str() && user != ANY_SANDBOX_USER && !is_inherited {
            return Err(Code::Forbidden.with(format!("\"{user:.64}\" is not this sandbox's role: use DATABASE_URL")));
        }
        let database = self.record(&role.database).await?.id;
        let session = self.servers.entry(&database).open_session(sandbox.as_str())?;
        Ok(Admission { database, role: sandbox.to_string(), session })
    }

    /// Cuts the sessions that were opened with the passwords of a person who has been removed.
    pub async fn close_sessions_of_removed(self: &Arc<Self>) -> Result<()> {
        let read = |db: &Connection| {
            let mut ids = Vec::new();
            for record in databases::all(db)? {
                if Tenancy::is_removed(db, &record.org, &record.owner)? {
                    ids.push(record.id);
                }
            }
            Ok(ids)
        };
        for id in self.ledger.read(read).await? {
            self.servers.entry(&id).close_sessions(Some(&id));
        }
        Ok(())
    }
}
