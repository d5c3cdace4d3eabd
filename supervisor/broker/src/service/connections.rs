//! Saving, listing, deleting and opening connections.

use mayfly_ledger::Connection;
use mayfly_outbound::Request;
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{
    Code, ConnectionType, CreateConnection, Error, Grant, HttpCall, OrgId, Result, SavedConnection, limits, new_id,
};
use serde_json::json;

use crate::db;
use crate::rules::scrub::Scrubber;
use crate::rules::target::Target;
use crate::service::broker::Broker;

/// A connection as one run or sandbox may use it.
pub struct Granted {
    pub saved: SavedConnection,
    /// What the connection itself allows, and what its user was granted. A call must pass both.
    pub grants: [Grant; 2],
    pub secrets: Vec<String>,
    pub(crate) scrubber: Scrubber,
    pub(crate) target: Target,
}

fn own_lists(saved: &SavedConnection) -> Grant {
    let SavedConnection { name, methods, paths, tools, .. } = saved.clone();
    Grant { name, methods, paths, tools }
}

/// Refuses a grant with a list that is for the other type of connection.
fn check_fits(kind: ConnectionType, grant: &Grant) -> Result<()> {
    let name = &grant.name;
    match kind {
        ConnectionType::Http if grant.tools.is_some() => {
            Err(Error::invalid(format!("{name:?}: only type `mcp` takes `tools`")))
        }
        ConnectionType::Mcp if grant.methods.is_some() || grant.paths.is_some() => {
            Err(Error::invalid(format!("{name:?}: only type `http` takes `methods` and `paths`")))
        }
        _ => Ok(()),
    }
}

impl Broker {
    pub async fn save(
        &self,
        caller: &Caller,
        request: CreateConnection,
        idempotency_key: IdempotencyKey,
    ) -> Result<SavedConnection> {
        let CreateConnection { name, kind, url, headers, description, methods, paths, tools } = request;
        let reads = || (kind == ConnectionType::Http).then(|| vec!["GET".into(), "HEAD".into()]);
        let methods = methods.map(|all| all.iter().map(|method| method.to_ascii_uppercase()).collect()).or_else(reads);
        let act = Act::by(caller, (self.clock)());
        let header_names = headers.keys().cloned().collect();
        let id = new_id("conn");
        let owner = caller.name();
        let created_at = act.at;
        let saved =
            SavedConnection { id, name, kind, description, header_names, methods, paths, tools, owner, created_at };
        own_lists(&saved).validate()?;
        check_fits(kind, &own_lists(&saved))?;
        if let Some(description) = &saved.description {
            limits::text("description", description, limits::DESCRIPTION_BYTES)?;
        }
        let call = HttpCall { url, headers, ..HttpCall::default() };
        self.outbound.check(&Request::new(&call)?).await?;
        let target = Target { url: call.url, headers: call.headers };
        let vault = self.vault.clone();
        let insert = move |db: &Connection| {
            let others = db::list(db, &act.org)?;
            if others.iter().any(|other| other.name == saved.name) {
                return Err(Code::Conflict.with(format!("there is a connection {:?} already", saved.name)).into());
            }
            limits::at_most("the organization", others.len() + 1, limits::DEFINITIONS_PER_ORG, "connections")?;
            db::insert(db, &vault, &act.org, &saved, target)?;
            act.record(db, "connection.created", &saved.id, json!({"name": saved.name}))?;
            idempotency_key.remember(db, saved)
        };
        Ok(self.ledger.write("connection", insert).await?)
    }

    pub async fn connections(&self, caller: &Caller) -> Result<Vec<SavedConnection>> {
        let org = caller.org.id.clone();
        Ok(self.ledger.read(move |db| db::list(db, &org)).await?)
    }

    /// Deletes a connection. Runs and sandboxes that have it are refused from their next call on.
    pub async fn delete(&self, caller: &Caller, name: String) -> Result<()> {
        let act = Act::by(caller, (self.clock)());
        let delete = move |db: &Connection| {
            let id = db::find(db, &act.org, &name)?.id;
            db::delete(db, &id)?;
            act.record(db, "connection.deleted", &id, json!({"name": name}))
        };
        Ok(self.ledger.write_even_if_full("connection_deleted", delete).await?)
    }

    pub(crate) async fn require_saved(&self, granted: &Granted) -> Result<()> {
        let id = granted.saved.id.clone();
        if !self.ledger.read(move |db| db::exists(db, &id)).await? {
            return Err(Code::Forbidden.with("the connection has been deleted"));
        }
        Ok(())
    }

    pub async fn open(&self, org: &OrgId, grant: &Grant) -> Result<Granted> {
        let org = org.clone();
        let name = grant.name.clone();
        let vault = self.vault.clone();
        let open = move |db: &Connection| {
            let saved = db::find(db, &org, &name)?;
            let target = db::target(db, &vault, &saved.id)?;
            Ok((saved, target))
        };
        let (saved, target) = self.ledger.read(open).await?;
        check_fits(saved.kind, grant)?;
        let grants = [own_lists(&saved), grant.clone()];
        let secrets = target.secrets()?;
        let scrubber = Scrubber::new(secrets.iter().chain(&target.addresses()?))?;
        Ok(Granted { saved, grants, secrets, scrubber, target })
    }

    /// Refuses grants that are malformed, or name no connection.
    pub async fn open_all(&self, org: &OrgId, grants: &[Grant]) -> Result<Vec<Granted>> {
        Grant::validate_all(grants)?;
        futures_util::future::try_join_all(grants.iter().map(|grant| self.open(org, grant))).await
    }
}
