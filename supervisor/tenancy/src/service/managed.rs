//! The caller as whom the supervisor looks after a database, which outlives the key that made it.

use mayfly_ledger::Connection;
use mayfly_types::{Error, Key, KeyId, OrgId, Result, Role};

use crate::db::{orgs, people};
use crate::model::caller::{Caller, Managed};
use crate::service::tenancy::Tenancy;

/// Whose a database is.
pub struct DatabaseOwner {
    pub database: String,
    pub org: OrgId,
    pub name: String,
    /// The key that made the database.
    pub key: KeyId,
}

impl Tenancy {
    /// Gives a caller whose work counts against the owner's quota, and is billed to the owner.
    pub async fn manager_of(&self, owner: DatabaseOwner) -> Result<Caller> {
        let now = self.now();
        let read = move |db: &Connection| {
            let org = orgs::find(db, owner.org.as_str())?.ok_or_else(|| Error::internal("its organization is gone"))?;
            let quota = Self::quota_of_owner(db, &org, &owner.name, &owner.key)?;
            let key = Key {
                id: owner.key,
                org: owner.org,
                name: owner.name,
                role: Role::Member,
                person: None,
                sandbox: None,
                created_at: now,
                expires_at: None,
                revoked_at: None,
            };
            Ok(Caller { managed: Some(Managed { database: owner.database, quota }), ..Caller::new(org, key, None) })
        };
        Ok(self.ledger.read(read).await?)
    }

    /// Tells whether an owner is a person who has been removed from the organization.
    pub fn is_removed(db: &Connection, org: &OrgId, owner: &str) -> mayfly_ledger::Result<bool> {
        Ok(people::find(db, org, owner)?.is_some_and(|person| person.removed_at.is_some()))
    }
}
