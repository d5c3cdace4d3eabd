//! [`Control`], and how a control plane starts.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::Context;
use jiff::Timestamp;
use mayfly_catalog::Objects;
use mayfly_fleet::protocol::calls::BucketAccess;
use mayfly_fleet::protocol::changes::Event;
use mayfly_fleet::transport::peer::Peer;
use mayfly_fleet::transport::tls::{self, Identity, name_of_host};
use mayfly_ledger::vault::Vault;
use mayfly_preview::Previews;
use mayfly_tenancy::{Caller, Tenancy};
use mayfly_types::config::Config;
use mayfly_types::{Error, InstanceId, Result};
use mayfly_util::{Clock, lock};
use serde_json::Value;

use crate::db::connection::{Connection, Db, Postgres, Transaction, begin, commit};
use crate::db::schema::{self, Founding};
use crate::db::{definitions, events};
use crate::model::host::Host;
use crate::state::replica::Replica;
use crate::state::secrets::Secrets;
use crate::state::stats::Stats;

/// What the fleet's secrets are encrypted for.
const SECRETS_PLACE: &str = "fleet";

pub struct Control {
    pub(crate) config: Config,
    pub(crate) clock: Clock,
    pub(crate) postgres: Postgres,
    /// It has the master key.
    pub(crate) vault: Vault,
    pub(crate) secrets: Secrets,
    pub(crate) identity: Arc<Identity>,
    pub(crate) replica: Replica,
    pub(crate) previews: Previews,
    pub(crate) bucket_access: BucketAccess,
    pub(crate) bucket: Objects,
    pub(crate) stats: Stats,
    /// The client of each host, by its id.
    peers: Mutex<HashMap<String, Peer>>,
}

async fn found_or_find(db: &Transaction<'_>, vault: &Vault) -> Result<Founding> {
    if let Some(founding) = schema::founding(db).await? {
        return Ok(founding);
    }
    let secrets = serde_json::to_vec(&Secrets::generate()?).map_err(Error::internal)?;
    let founding = Founding { id: InstanceId::generate().to_string(), secrets: vault.wrap(SECRETS_PLACE, &secrets)? };
    schema::found(db, &founding).await?;
    Ok(founding)
}

impl Control {
    /// Makes the tables if they are new. `ensure_key` sees to it that an operator has a key, while no other control
    /// plane is starting.
    pub async fn open(
        config: Config,
        vault: Vault,
        ensure_key: impl AsyncFnOnce(&Config, &Tenancy) -> anyhow::Result<()>,
    ) -> anyhow::Result<Arc<Self>> {
        let clock = mayfly_util::system_clock();
        let postgres = Postgres::open(&config)?;
        let replica = Replica::open(&config.data_dir.join("cache"), clock.clone()).await?;
        let outbound = mayfly_sandbox::open_outbound(&config)?;

        let mut connection = postgres.connection().await?;
        let db = begin(&mut connection).await?;
        schema::lock_for_start(&db).await?;
        schema::migrate(&db).await?;
        let founding = found_or_find(&db, &vault).await?;
        let secrets = vault.unwrap_at(SECRETS_PLACE, &founding.secrets).ok();
        let secrets = secrets
            .context("this is not the fleet's master key: set `master_key_file` to that of its first control plane")?;
        let secrets: Secrets = serde_json::from_slice(&secrets)?;
        let bucket_access = BucketAccess::of(&config, founding.id.into());
        let bucket = Objects::open(&config, &bucket_access.fleet, &outbound)?;

        replica.catch_up(&db, &vault).await?;
        ensure_key(&config, &replica.tenancy).await?;
        definitions::propose(&db, &vault, "control plane", replica.own_changes().await?).await?;
        commit(db).await?;

        Ok(Arc::new(Self {
            previews: Previews::new(&config, &vault, clock.clone()),
            identity: secrets.control_identity()?,
            config,
            clock,
            postgres,
            vault,
            secrets,
            replica,
            bucket_access,
            bucket,
            stats: Stats::default(),
            peers: Mutex::default(),
        }))
    }

    pub(crate) fn now(&self) -> Timestamp {
        (self.clock)()
    }

    /// Whoever has a connection asks for no second one, and gives it back before calling a host.
    pub(crate) async fn db(&self) -> Result<Connection> {
        self.postgres.connection().await
    }

    pub(crate) async fn catch_up(&self) -> Result<()> {
        self.replica.catch_up(&self.db().await?, &self.vault).await
    }

    /// Gives the client of a host, or refuses if the host is away.
    pub(crate) fn peer(&self, host: &Host) -> Result<Peer> {
        host.require_reachable()?;
        let address = host.address.as_deref().unwrap_or_default();
        let mut peers = lock(&self.peers);
        if let Some(peer) = peers.get(&host.id).filter(|peer| peer.address == address) {
            return Ok(peer.clone());
        }
        let tls = tls::client(Some(self.identity.clone()), &self.secrets.of_hosts.certificate)?;
        let peer = Peer::new(tls, address, name_of_host(&host.id), format!("host {}", host.name))?;
        peers.insert(host.id.clone(), peer.clone());
        Ok(peer)
    }

    /// Adds an event about the fleet to the log of the organization that operates it.
    pub(crate) async fn log(
        &self,
        db: &impl Db,
        caller: Option<&Caller>,
        action: &str,
        subject: &str,
        detail: Value,
    ) -> Result<()> {
        let operator = self.replica.ledger.read(mayfly_tenancy::operator_org).await?;
        let org = operator.ok_or_else(|| Error::internal("no organization operates the fleet"))?.id;
        let actor = caller.map(|caller| caller.key.id.clone());
        events::insert(
            db,
            &Event { org, at: self.now(), actor, action: action.into(), subject: subject.into(), detail },
        )
        .await
    }
}
