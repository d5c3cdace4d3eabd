//! Starts the parts in order, serves until told to stop, and stops them.

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use mayfly_api::{Backend, Front, Listeners};
use mayfly_databases::{DatabaseKinds, Listener};
use mayfly_fleet::Door;
use mayfly_ledger::Ledger;
use mayfly_sandbox::{HostParts, Sandboxes, open_host};
use mayfly_tenancy::Tenancy;
use mayfly_types::appliance::SupervisorState;
use mayfly_types::config::Config;
use mayfly_types::{Code, InstanceId};
use sd_notify::NotifyState;
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::data_dir::DataDir;
use crate::fleet::Joined;
use crate::services::Started;
use crate::{credentials, report, tls};

pub fn stop_on_signal() -> Result<CancellationToken> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    // A closed terminal is a request to stop, unless this runs under `nohup`.
    // SAFETY: takes integers. The handler below replaces this at once.
    let heeds_hangup = unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) } != libc::SIG_IGN;
    let mut hangup = signal(SignalKind::hangup())?;
    let stop = CancellationToken::new();
    let guard = stop.clone().drop_guard();
    tokio::spawn(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {}, _ = hangup.recv(), if heeds_hangup => {} }
        tracing::info!("stopping");
        drop(guard);
    });
    Ok(stop)
}

fn problem(error: &anyhow::Error) -> SupervisorState {
    SupervisorState { problem: Some(format!("{error:#}")), ..SupervisorState::default() }
}

pub async fn run(config: Config) -> Result<()> {
    report::to_appliance(&config, SupervisorState::default())?;
    let served = serve(config.clone()).await;
    let reported = report::to_appliance(&config, served.as_ref().err().map(problem).unwrap_or_default());
    served.and(reported)
}

pub async fn listen(config: &Config) -> Result<Listeners> {
    let bind = async |address| TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"));
    let only_databases = match config.database_listen {
        Some(address) => Some(bind(address).await?),
        None => None,
    };
    Ok(Listeners { main: bind(config.listen).await?, only_databases })
}

async fn serve(mut config: Config) -> Result<()> {
    let stop = stop_on_signal()?;
    let key_requests = signal(SignalKind::user_defined1())?;
    let tls = tls::server(&config)?;
    let data = DataDir::claim(&config.data_dir)?;
    config.data_dir = data.path.clone();
    let listeners = listen(&config).await?;
    let url = format!("{}://{}", if tls.is_some() { "https" } else { "http" }, listeners.main.local_addr()?);

    let ledger = Ledger::open(&data.path.join("ledger.db"))?;
    if let Err(error) = ledger.replenish().await {
        tracing::warn!("cannot reserve space in the ledger: {error}");
    }
    tokio::spawn(report::feed_watchdog(ledger.clone()));
    let mut vault = credentials::vault(&config, &ledger).await?;
    let link = mayfly_fleet::enrol(&config, &ledger, &vault, &data.instance, &stop).await?;
    let joined = link.map(|link| Joined::new(link, &config)).transpose()?;
    let mut door = None;
    if let Some(Joined { link, .. }) = &joined {
        vault = vault.signing_with(link.enrolment.signing_key);
        door = Some(Door::bind(&mut config, link).await?);
    }
    let clock = mayfly_util::system_clock();
    let tenancy = Arc::new(Tenancy::new(ledger.clone(), vault.clone(), clock.clone()));
    // The keys of a fleet come from its control planes.
    if joined.is_none() {
        credentials::ensure_admin_key(&config, &tenancy).await?;
        tokio::spawn(issue_admin_keys(key_requests, config.clone(), tenancy.clone()));
    }

    // The API is served from here on, so that it can say why the sandboxes are not ready.
    let console_key = config.appliance.then(|| credentials::admin_key_file(&config));
    let previews = mayfly_preview::Previews::new(&config, &vault, clock.clone());
    let backend = Arc::new(Backend {
        records: Arc::new(ledger.clone()),
        ledger: ledger.clone(),
        clock: clock.clone(),
        tenancy,
        previews,
        database_listener: Listener::new(tls.clone())?,
        services: OnceLock::new(),
        public_url: config.public_url.clone(),
        console_key,
    });
    let router = mayfly_api::router(backend.clone(), joined.as_ref().map(|joined| joined.link.api()));
    let front =
        Front { router: router.clone(), tls, tenancy: backend.tenancy.clone(), databases: Some(backend.clone()) };
    let api = tokio::spawn(mayfly_api::serve(listeners, front, stop.clone()));
    let database_kinds = DatabaseKinds::default();
    let kinds = database_kinds.all();
    let instance = data.instance.clone();
    let mut parts = HostParts {
        config: Arc::new(config.clone()),
        instance,
        ledger,
        vault,
        clock,
        kinds,
        fleet: None,
        fleet_bucket: None,
    };
    if let Some(joined) = &joined {
        joined.add_to(&mut parts);
    }
    let host = open_host(parts.clone()).await;
    let started = match &host {
        Ok(opened) => Started::start(&parts, opened, &backend.tenancy, &database_kinds, &stop).await,
        Err(error) => Err(anyhow::anyhow!("{error:#}")),
    };
    backend.services.get_or_init(|| match &started {
        Ok(started) => Ok(started.services.clone()),
        Err(error) => Err(Code::NotReady.with(format!("no sandbox can run: {error:#}"))),
    });

    let mut member = None;
    if let (Some(joined), Some(door), Ok(opened), Ok(started)) = (&joined, door, &host, &started) {
        let running = joined.start(&parts, opened, started, &backend.tenancy, &stop).await?;
        door.serve(running.clone(), router, stop.clone())?;
        member = Some(running);
    }

    let serving = Serving { config: &config, instance: &data.instance, url, api, stop };
    let served = match started {
        Ok(started) => serving.with_sandboxes(started).await,
        Err(error) => serving.without_sandboxes(error).await,
    };
    if let Some(member) = member
        && let Err(error) = member.flush().await
    {
        tracing::warn!("the fleet learns of this stop at the next start: {error}");
    }
    let closed = match host {
        Ok(opened) => opened.host.close().await,
        Err(_) => Ok(()),
    };
    if served.is_err()
        && let Err(error) = &closed
    {
        tracing::error!("{error:#}");
    }
    served.and(closed)
}

/// Makes a new admin key at each signal.
async fn issue_admin_keys(mut requests: Signal, config: Config, tenancy: Arc<Tenancy>) {
    while requests.recv().await.is_some() {
        if let Err(error) = credentials::issue_admin_key(&config, &tenancy).await {
            tracing::error!("cannot make a new admin key: {error:#}");
        }
    }
}

/// A supervisor whose API is being served. The API's task ends when `stop` is cancelled.
struct Serving<'a> {
    config: &'a Config,
    instance: &'a InstanceId,
    url: String,
    api: JoinHandle<()>,
    stop: CancellationToken,
}

impl Serving<'_> {
    /// Reports that the supervisor is ready, and stops the services once the API has ended.
    async fn with_sandboxes(self, started: Started) -> Result<()> {
        let Self { config, instance, url, api, stop } = self;
        let accelerator = mayfly_types::wire_name(&started.sandboxes.ready().accelerator);
        tracing::info!(%instance, accelerator, "ready on {url}");
        report::to_systemd(&[NotifyState::Ready, NotifyState::Status(&format!("Ready on {url} ({accelerator})"))]);
        let proven = if config.appliance { prove(config, &started.sandboxes, &stop).await } else { Ok(()) };

        api.await?;
        report::to_systemd(&[NotifyState::Stopping]);
        started.stop().await?;
        proven
    }

    /// Fails with `cause`, except on an appliance. That has no shell, so its API stays up as the way to mend it.
    async fn without_sandboxes(self, cause: anyhow::Error) -> Result<()> {
        if !self.config.appliance || self.stop.is_cancelled() {
            return Err(cause);
        }
        tracing::error!("no sandbox can run: {cause:#}");
        report::to_appliance(self.config, problem(&cause))?;
        report::to_systemd(&[NotifyState::Ready, NotifyState::Status("No sandbox can run")]);
        Ok(self.api.await?)
    }
}

/// An appliance is ready, and its boot good, only once a guest has run.
async fn prove(config: &Config, sandboxes: &Sandboxes, stop: &CancellationToken) -> Result<()> {
    let ready = Some(sandboxes.ready());
    report::to_appliance(config, SupervisorState { ready: ready.clone(), ..SupervisorState::default() })?;
    let Some(proof) = stop.run_until_cancelled(sandboxes.prove()).await else { return Ok(()) };
    let problem = proof.err().map(|error| format!("a trial sandbox failed: {error:#}"));
    if let Some(problem) = &problem {
        tracing::error!("{problem}");
    }
    report::to_appliance(config, SupervisorState { ready, proven: problem.is_none(), problem })
}
