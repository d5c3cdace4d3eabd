//! Saving, listing, changing, deleting and opening connections.

use mayfly_ledger::Connection;
use mayfly_outbound::Request;
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{
    Code, ConnectionType, CreateConnection, Error, Grant, HttpCall, OrgId, ReplaceCredentials, Result, Sandbox,
    SavedConnection, limits, new_id,
};
use serde_json::json;

use crate::db;
use crate::rules::authority::check_host;
use crate::rules::scrub::Scrubber;
use crate::rules::target::Target;
use crate::service::broker::Broker;

/// A connection as one run or sandbox may use it.
#[derive(Clone)]
pub struct Granted {
    pub saved: SavedConnection,
    /// What the connection itself allows, and what its user was granted. A call must pass both.
    pub grants: [Grant; 2],
    pub secrets: Vec<String>,
    /// Masks the secrets and the server's address, for errors.
    pub(crate) scrubber: Scrubber,
    pub(crate) target: Target,
    /// Whether it is in the ledger. One that stands for a header rule is not.
    pub(crate) is_stored: bool,
}

impl Granted {
    fn new(saved: SavedConnection, grants: [Grant; 2], target: Target) -> Result<Self> {
        let mut secrets = target.secrets()?;
        // A guest that calls a host by its own name writes the whole path itself.
        if saved.host.is_none() {
            secrets.extend(target.secrets_of_path()?);
        }
        let scrubber = Scrubber::new(secrets.iter().chain(&target.addresses()?))?;
        Ok(Self { saved, grants, secrets, scrubber, target, is_stored: true })
    }
}

/// To a developer, a connection that is neither theirs nor shared with them is no different from none.
fn require_visible(caller: &Caller, saved: &SavedConnection) -> Result<()> {
    if !caller.may_use(&saved.owner, &saved.id) {
        return Err(Code::NotFound.with(format!("there is no connection {:?}", saved.name)));
    }
    Ok(())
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
        let CreateConnection { name, kind, url, headers, description, methods, paths, tools, host, oauth } = request;
        let reads = || (kind == ConnectionType::Http).then(|| vec!["GET".into(), "HEAD".into()]);
        let methods = methods.map(|all| all.iter().map(|method| method.to_ascii_uppercase()).collect()).or_else(reads);
        let act = Act::by(caller, (self.clock)());
        let header_names = headers.keys().cloned().collect();
        let uses_oauth = oauth.is_some();
        let id = new_id("conn");
        let owner = caller.name();
        let created_at = act.at;
        let saved = SavedConnection {
            id,
            name,
            kind,
            description,
            header_names,
            methods,
            paths,
            tools,
            host,
            uses_oauth,
            owner,
            created_at,
        };
        own_lists(&saved).validate()?;
        check_fits(kind, &own_lists(&saved))?;
        if let Some(description) = &saved.description {
            limits::text("description", description, limits::DESCRIPTION_BYTES)?;
        }
        match &saved.host {
            Some(_) if kind == ConnectionType::Mcp => return Err(Error::invalid("only type `http` takes `host`")),
            Some(host) => check_host("host", host)?,
            None => {}
        }
        let target = Target { url, headers, oauth: oauth.map(Into::into) };
        self.check_target(&target).await?;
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

    /// Refuses a URL or credentials that could not be used now.
    async fn check_target(&self, target: &Target) -> Result<()> {
        let call = HttpCall { url: target.url.clone(), headers: target.headers.clone(), ..HttpCall::default() };
        self.outbound.check(&Request::new(&call)?).await?;
        let Some(client) = target.oauth.as_ref().map(|oauth| &oauth.client) else { return Ok(()) };
        limits::filled("oauth.client_id", &client.client_id, limits::URL_BYTES)?;
        for text in
            [&client.client_secret, &client.refresh_token, &client.scope, &client.resource].into_iter().flatten()
        {
            limits::filled("each field of `oauth`", text, limits::URL_BYTES)?;
        }
        if client.client_secret.is_none() && client.refresh_token.is_none() {
            return Err(Error::invalid("`oauth` needs a `client_secret` or a `refresh_token`"));
        }
        let name_field = |error: Error| error.code.with(format!("`oauth.token_url`: {error}"));
        let call = HttpCall { url: client.token_url.clone(), ..HttpCall::default() };
        self.outbound.check(&Request::new(&call).map_err(name_field)?).await.map_err(name_field)
    }

    /// Replaces a connection's credentials. Runs and sandboxes that have it use the new ones from their next call on.
    pub async fn replace_credentials(
        &self,
        caller: &Caller,
        name: String,
        request: ReplaceCredentials,
    ) -> Result<SavedConnection> {
        let Granted { mut saved, target: old, .. } = self.open_for(caller, &name.into()).await?;
        caller.require_owner(&saved.owner, &saved.name)?;
        let _changing = self.changing.lock(&saved.id).await;
        let ReplaceCredentials { headers, oauth, url } = request;
        saved.header_names = headers.keys().cloned().collect();
        saved.uses_oauth = oauth.is_some();
        let target = Target { url: url.unwrap_or(old.url), headers, oauth: oauth.map(Into::into) };
        self.check_target(&target).await?;

        let act = Act::by(caller, (self.clock)());
        let vault = self.vault.clone();
        let replace = move |db: &Connection| {
            db::set_target(db, &vault, &saved.id, target)?;
            db::update(db, &saved)?;
            act.record(db, "connection.changed", &saved.id, json!({"name": saved.name}))?;
            Ok(saved)
        };
        Ok(self.ledger.write("connection_changed", replace).await?)
    }

    pub async fn connections(&self, caller: &Caller) -> Result<Vec<SavedConnection>> {
        let org = caller.org.id.clone();
        let mut all = self.ledger.read(move |db| db::list(db, &org)).await?;
        all.retain(|saved| caller.may_use(&saved.owner, &saved.id));
        Ok(all)
    }

    /// Deletes a connection. Runs and sandboxes that have it are refused from their next call on.
    pub async fn delete(&self, caller: &Caller, name: String) -> Result<()> {
        let act = Act::by(caller, (self.clock)());
        let caller = caller.clone();
        let delete = move |db: &Connection| {
            let saved = db::find(db, &act.org, &name)?;
            require_visible(&caller, &saved)?;
            caller.require_owner(&saved.owner, &name)?;
            let id = saved.id;
            db::delete(db, &id)?;
            act.record(db, "connection.deleted", &id, json!({"name": name}))
        };
        Ok(self.ledger.write_even_if_full("connection_deleted", delete).await?)
    }

    /// Gives a connection with the credentials that it has now, or refuses if it has been deleted.
    pub(crate) async fn as_it_is_now(&self, granted: &Granted) -> Result<Granted> {
        if !granted.is_stored {
            return Ok(granted.clone());
        }
        let target = self.current_target(&granted.saved.id).await?;
        Granted::new(granted.saved.clone(), granted.grants.clone(), target)
    }

    async fn open(&self, org: &OrgId, grant: &Grant) -> Result<Granted> {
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
        Granted::new(saved, grants, target)
    }

    /// Opens a connection that a sandbox was given. Somebody else's later connection of that name is refused.
    pub(crate) async fn open_for_sandbox(&self, org: &OrgId, sandbox: &Sandbox, grant: &Grant) -> Result<Granted> {
        let granted = self.open(org, grant).await?;
        let is_later = granted.saved.created_at > sandbox.created_at;
        if is_later && granted.saved.owner != sandbox.owner {
            let why = format!("the connection {:?} that this sandbox was given has been deleted", grant.name);
            return Err(Code::Forbidden.with(why));
        }
        Ok(granted)
    }

    async fn open_for(&self, caller: &Caller, grant: &Grant) -> Result<Granted> {
        let granted = self.open(&caller.org.id, grant).await?;
        require_visible(caller, &granted.saved)?;
        Ok(granted)
    }

    /// Refuses grants that are malformed, or name no connection that the caller may use.
    pub async fn open_all(&self, caller: &Caller, grants: &[Grant]) -> Result<Vec<Granted>> {
        Grant::validate_all(grants)?;
        futures_util::future::try_join_all(grants.iter().map(|grant| self.open_for(caller, grant))).await
    }
}
