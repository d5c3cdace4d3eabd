//! Describes and lists databases.

use std::sync::Arc;

use mayfly_ledger::Connection;
use mayfly_sandbox::Sandboxes;
use mayfly_tenancy::{Caller, Need};
use mayfly_types::{
    ByteCount, Code, Database, DatabaseAddress, DatabaseConnection, DatabaseFilter, DatabaseLog, Result, Shareable,
    limits,
};

use crate::awake::entry::Condition;
use crate::db::databases;
use crate::model::record::{Credentials, DEFAULT_DATABASE, Record};
use crate::service::databases::{Databases, Parts};

/// The listener, as one client reaches it.
#[derive(Clone)]
pub struct Endpoint {
    address: DatabaseAddress,
    requires_tls: bool,
}

impl Databases {
    /// Gives the endpoint for a client whose request had this `Host` header.
    ///
    /// A header with no port has come through a proxy for HTTP, so the port is then the listener's own.
    pub fn endpoint(&self, host_header: &str) -> Result<Endpoint> {
        let config = &self.config;
        let as_given = DatabaseAddress::parse(host_header);
        let mut address = as_given.unwrap_or(DatabaseAddress { host: host_header.into(), port: config.listen.port() });
        if let Some(apart) = config.database_listen {
            address.port = apart.port();
        }
        Ok(Endpoint { address: config.database_address()?.unwrap_or(address), requires_tls: config.tls_cert.is_some() })
    }

    /// Describes a database, with its credentials if there is an endpoint.
    pub(crate) fn describe(
        &self,
        db: &Connection,
        record: Record,
        endpoint: Option<&Endpoint>,
    ) -> mayfly_ledger::Result<Database> {
        let volume = Parts::of(self.catalog.parts_of_database(db, &record.id)?).volume;
        let Condition { status, error, connections } = self.servers.entry(&record.id).condition(&record);
        let settings = record.settings;
        let mut database = Database {
            status,
            error,
            connections,
            held_bytes: volume.as_ref().map_or(ByteCount(0), |volume| volume.held),
            expires_at: volume.and_then(|volume| volume.expires_at()),
            cost_micros: Sandboxes::cost_of_purpose(db, &record.org, &record.id)?,
            id: record.id,
            name: record.name,
            label: settings.label,
            cpu: settings.cpu,
            memory_mb: settings.memory_mb,
            storage_mb: settings.storage_mb,
            always_on: settings.always_on,
            idle_seconds: settings.idle_seconds,
            backup_every_seconds: settings.backup_every_seconds,
            keep_backups_seconds: settings.keep_backups_seconds,
            backup_error: record.backup_error,
            owner: record.owner,
            created_at: record.created_at,
            cloned_from: record.cloned_from,
            sandbox_id: record.sandbox,
            survives_host_loss: self.catalog.survival_of_local(),
            connection_url: None,
            host: None,
            port: None,
            username: None,
            password: None,
            database: None,
        };
        if let Some(endpoint) = endpoint {
            let Credentials { password, .. } = self.vault.open(db, &database.id, &record.credentials)?;
            add_credentials(&mut database, endpoint, password);
        }
        Ok(database)
    }

    pub async fn get(self: &Arc<Self>, caller: &Caller, named: &str, endpoint: Endpoint) -> Result<Database> {
        let record = self.find(caller, named).await?;
        let may_connect = caller.require(Need::Manage).is_ok() && caller.may_own(&record.owner);
        let databases = self.clone();
        let describe = move |db: &Connection| {
            let record = databases::require(db, &record.id)?;
            databases.describe(db, record, Some(&endpoint).filter(|_| may_connect))
        };
        Ok(self.ledger.read(describe).await?)
    }

    pub async fn connection(
        self: &Arc<Self>,
        caller: &Caller,
        named: &str,
        endpoint: Endpoint,
    ) -> Result<DatabaseConnection> {
        let Database { connection_url, owner, .. } = self.get(caller, named, endpoint).await?;
        let refusal = || Code::Forbidden.with(format!("the password is {owner}'s: take a branch, or use a sandbox"));
        Ok(DatabaseConnection { connection_url: connection_url.ok_or_else(refusal)? })
    }

    /// Lists one page of databases, oldest first, without their credentials.
    pub async fn list(self: &Arc<Self>, caller: &Caller, filter: DatabaseFilter) -> Result<Vec<Database>> {
        let page = limits::page(filter.limit)?;
        let after = match &filter.after {
            Some(named) => Some(self.find(caller, named).await?.id),
            None => None,
        };
        let reader = caller.clone();
        let databases = self.clone();
        let read = move |db: &Connection| {
            let mut records = databases::of_org(db, &reader.org.id)?;
            records.retain(|record| record.is_visible_to(&reader));
            let first = records.iter().position(|record| Some(&record.id) == after.as_ref()).map_or(0, |last| last + 1);
            records.into_iter().skip(first).take(page).map(|record| databases.describe(db, record, None)).collect()
        };
        Ok(self.ledger.read_for(&caller.org.id, read).await?)
    }

    pub async fn log(&self, caller: &Caller, named: &str) -> Result<DatabaseLog> {
        let record = self.find_own(caller, named).await?;
        Ok(DatabaseLog { text: self.servers.entry(&record.id).log.text() })
    }

    pub async fn shareable(&self, caller: &Caller, named: &str) -> Result<Shareable> {
        let Record { id, owner, .. } = self.find(caller, named).await?;
        Ok(Shareable { id, owner })
    }
}

fn add_credentials(database: &mut Database, endpoint: &Endpoint, password: String) {
    let DatabaseAddress { host, port } = &endpoint.address;
    let user = &database.id;
    // Without a certificate of the operator's, drivers that verify whenever TLS is required could not connect.
    let options = if endpoint.requires_tls { "?sslmode=require" } else { "" };
    database.connection_url = Some(format!("postgresql://{user}:{password}@{host}:{port}/{DEFAULT_DATABASE}{options}"));
    database.host = Some(host.trim_matches(['[', ']']).into());
    database.port = Some(*port);
    database.username = Some(user.clone());
    database.password = Some(password);
    database.database = Some(DEFAULT_DATABASE.into());
}
