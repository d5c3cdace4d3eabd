//! Makes the roles in a running database agree with the ledger.

use mayfly_types::{Describe, Result};

use crate::db::statements;
use crate::model::record::{Record, SandboxRole, is_managed_role};
use crate::server::admin::AdminSession;
use crate::server::process::Server;

/// A role that should be gone, and is not.
pub struct Survivor {
    pub role: String,
    pub error: mayfly_types::Error,
}

/// Which are dropped of the roles that a database should not have: those of ended sandboxes, and of a branch's source.
#[derive(Clone, Copy)]
pub enum Drops<'a> {
    All,
    Only(&'a str),
    None,
}

impl Drops<'_> {
    fn includes(self, role: &str) -> bool {
        match self {
            Self::All => true,
            Self::Only(only) => role == only,
            Self::None => false,
        }
    }
}

/// Creates the roles that are missing, and drops others.
pub async fn reconcile(
    server: &Server,
    record: &Record,
    roles: &[SandboxRole],
    drops: Drops<'_>,
) -> Result<Vec<Survivor>> {
    let mut session = AdminSession::open(server).await?;
    let mut present = session.run(statements::LIST_ROLES).await?;
    present.retain(|name| is_managed_role(name));

    let mut creations = String::new();
    if !present.contains(&record.id) {
        creations += &statements::create_owner(&record.id);
    }
    for role in roles.iter().filter(|role| !present.contains(&role.sandbox.to_string())) {
        let is_own_branch = record.sandbox.as_ref() == Some(&role.sandbox);
        let create = if is_own_branch { statements::create_superuser } else { statements::create_user };
        creations += &create(role.sandbox.as_str());
    }
    if !creations.is_empty() {
        session.run(&creations).await.describe("cannot create a role")?;
    }

    present.retain(|name| *name != record.id && roles.iter().all(|role| role.sandbox.as_str() != name));
    present.retain(|name| drops.includes(name));
    let mut survivors = Vec::new();
    for role in present {
        if let Err(error) = drop_role(server, &mut session, &role, !record.has_run).await {
            survivors.push(Survivor { role, error });
        }
    }
    session.close().await?;
    Ok(survivors)
}

/// Drops a role. What it has made stays, and goes to `postgres`.
async fn drop_role(server: &Server, session: &mut AdminSession, role: &str, is_unused: bool) -> Result<()> {
    if !is_unused {
        session.run(&statements::end_sessions(role)).await?;
    }
    // Most roles own nothing, and the steps below take a session in each database.
    if session.run(&statements::drop_role(role)).await.is_ok() {
        return Ok(());
    }
    session.run(&statements::open_databases_of(role)).await?;
    for database in session.run(&statements::list_databases_of(role)).await? {
        let mut inside = AdminSession::open_in(server, &database).await?;
        inside.run(&statements::disown(role)).await?;
        inside.close().await?;
    }
    session.run(&statements::disown(role)).await?;
    session.run(&statements::drop_role(role)).await?;
    Ok(())
}
