//! Joining a fleet, and keeping the certificate of a member fresh.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use mayfly_ledger::vault::{Sealed, Vault};
use mayfly_ledger::{Connection, Ledger, set_setting, setting};
use mayfly_types::config::Config;
use mayfly_types::{Code, Error, InstanceId};
use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::db::{joining, membership, outbox};
use crate::member::link::Link;
use crate::protocol::calls::{Enrolment, Join, Joined, Renew};
use crate::protocol::token::Token;
use crate::transport::peer::Peer;
use crate::transport::tls::{self, CONTROL_NAME, Identity};

/// The setting that has a [`Stored`], and the owner of the key that it is sealed under.
const SETTING: &str = "fleet_enrolment";
/// The setting that a backup of a member has.
const RESTORED: &str = "restored_from_fleet";
const JOIN_PAUSE: Duration = Duration::from_secs(2);

#[derive(Clone, Serialize, Deserialize)]
struct Stored {
    /// The host's private key, in PKCS #8. It is stored before the join, so that a join can be repeated.
    key: Vec<u8>,
    authority: Vec<u8>,
    address: String,
    enrolment: Option<Enrolment>,
}

fn load(db: &Connection, vault: &Vault) -> mayfly_ledger::Result<Option<Stored>> {
    let Some(json) = setting(db, SETTING)? else { return Ok(None) };
    let sealed: Sealed = serde_json::from_str(&json).map_err(Error::internal)?;
    vault.open(db, SETTING, &sealed).map(Some)
}

fn store(db: &Connection, vault: &Vault, stored: &Stored) -> mayfly_ledger::Result<()> {
    let sealed = vault.seal(db, SETTING, stored)?;
    set_setting(db, SETTING, &serde_json::json!(sealed).to_string())
}

fn control_planes(stored: &Stored, identity: Option<Arc<Identity>>) -> Result<Peer> {
    let tls = tls::client(identity, &stored.authority)?;
    Ok(Peer::new(tls, &stored.address, CONTROL_NAME.into(), "the fleet's control planes".into())?)
}

/// Gives the link of a host that has joined, without asking anybody.
pub async fn resume(config: &Config, ledger: &Ledger, vault: &Vault) -> Result<Option<Arc<Link>>> {
    let reader = vault.clone();
    let Some(mut stored) = ledger.read(move |db| load(db, &reader)).await? else { return Ok(None) };
    let Some(enrolment) = stored.enrolment.clone() else { return Ok(None) };
    if let Some(address) = &config.join_address {
        stored.address.clone_from(address);
    }

    let begin = |db: &Connection| {
        outbox::install(db)?;
        membership::count_session(db)?;
        membership::find(db)
    };
    let membership = ledger.write_even_if_full("session", begin).await?.context("the ledger is of no fleet")?;
    let identity = Identity::new(enrolment.certificate.clone(), stored.key.clone())?;
    Ok(Some(Arc::new(Link {
        enrolment,
        control: control_planes(&stored, Some(identity.clone()))?,
        identity,
        authority: stored.authority,
        session: membership.sessions,
        claims: Arc::default(),
        storage_notes: Default::default(),
    })))
}

/// Joins the fleet that the settings name, unless the host has joined it. Gives `None` on a host that stands alone.
///
/// A member starts even if no control plane answers.
pub async fn enrol(
    config: &Config,
    ledger: &Ledger,
    vault: &Vault,
    instance: &InstanceId,
    stop: &CancellationToken,
) -> Result<Option<Arc<Link>>> {
    let joiner = Joiner { config, ledger, vault, instance };
    match resume(config, ledger, vault).await? {
        Some(link) => {
            // A certificate that has expired can be replaced only with a token.
            if let Err(error) = renew(&link, ledger, vault).await {
                tracing::warn!("cannot renew this host's certificate: {error:#}");
                if config.join_token.is_some()
                    && let Err(error) = joiner.join().await
                {
                    tracing::warn!("cannot join the fleet again: {error}");
                }
            }
        }
        None if config.join_address.is_none() && config.join_token.is_some() => {
            bail!("`join_token` needs `join_address`")
        }
        None if config.join_address.is_none() => return Ok(None),
        None => stop.run_until_cancelled(joiner.join_when_reachable()).await.context("stopped before the join")??,
    }
    resume(config, ledger, vault).await
}

/// Gets a new certificate, and the fleet's settings for the next start.
pub(crate) async fn renew(link: &Link, ledger: &Ledger, vault: &Vault) -> Result<()> {
    let enrolment = link.control.call(&Renew {}).await?;
    link.identity.renew(enrolment.certificate.clone());
    let vault = vault.clone();
    let save = move |db: &Connection| match load(db, &vault)? {
        Some(stored) => store(db, &vault, &Stored { enrolment: Some(enrolment), ..stored }),
        None => Ok(()),
    };
    Ok(ledger.write_even_if_full("enrolment", save).await?)
}

struct Joiner<'a> {
    config: &'a Config,
    ledger: &'a Ledger,
    vault: &'a Vault,
    instance: &'a InstanceId,
}

impl Joiner<'_> {
    async fn join_when_reachable(&self) -> Result<()> {
        loop {
            match self.join().await {
                Ok(()) => return Ok(()),
                Err(error) if matches!(error.code, Code::NotReady | Code::NoAnswer) => {
                    tracing::warn!("waiting to join: {error}")
                }
                Err(error) => bail!("cannot join the fleet: {error}"),
            }
            tokio::time::sleep(JOIN_PAUSE).await;
        }
    }

    /// Gives what is stored, with a key that is made now if there is none.
    async fn prepare(&self, token: &Token) -> mayfly_types::Result<Stored> {
        let fresh = Stored {
            key: KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).map_err(Error::internal)?.serialize_der(),
            authority: token.authority.clone(),
            address: self.config.join_address.clone().unwrap_or_default(),
            enrolment: None,
        };
        let vault = self.vault.clone();
        let prepare = move |db: &Connection| {
            if setting(db, RESTORED)?.is_some() {
                let why = "this data is a backup of a fleet's host, whose credits and usage would be counted twice";
                return Err(Error::invalid(format!("{why}: serve it alone, and export what you need")).into());
            }
            let stored = match load(db, &vault)? {
                Some(known) if known.enrolment.is_some() && known.authority != fresh.authority => {
                    return Err(Error::invalid("`join_token` is of another fleet than the one this host is in").into());
                }
                Some(known) => Stored { key: known.key, enrolment: known.enrolment, ..fresh },
                None => fresh,
            };
            store(db, &vault, &stored)?;
            Ok(stored)
        };
        Ok(self.ledger.write("enrolment", prepare).await?)
    }

    async fn join(&self) -> mayfly_types::Result<()> {
        let text =
            self.config.join_token.as_ref().ok_or_else(|| Error::invalid("`join_address` needs `join_token`"))?;
        let token = Token::parse(text)?;
        let stored = self.prepare(&token).await?;

        let name = match &self.config.host_name {
            Some(name) => name.clone(),
            None => nix::unistd::gethostname().map_err(Error::internal)?.to_string_lossy().into_owned(),
        };
        let public_key = KeyPair::try_from(&*stored.key).map_err(Error::internal)?.public_key_raw().to_vec();
        let request = Join { secret: token.secret, instance: self.instance.clone(), name, public_key };
        let control =
            control_planes(&stored, None).map_err(|error| Error::invalid(format!("`join_token`: {error}")))?;
        let Joined { enrolment, definitions } = control.call(&request).await?;

        tracing::info!("joined the fleet as {}", enrolment.name);
        let vault = self.vault.clone();
        let commit = move |db: &Connection| {
            if membership::find(db)?.is_none() {
                joining::join(db, &vault, &request.instance, &enrolment.name, &definitions)?;
            }
            store(db, &vault, &Stored { enrolment: Some(enrolment), ..stored })
        };
        Ok(self.ledger.write("joined", commit).await?)
    }
}
