//! `mayflyd control`: opens a fleet's control plane, and serves until told to stop.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mayfly_control::Control;
use mayfly_ledger::vault::Vault;
use mayfly_types::config::Config;
use mayfly_types::{Code, Error};
use sd_notify::NotifyState;
use tokio::net::TcpListener;

use crate::{credentials, data_dir, report, serve, tls};

const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub async fn run(config: Config) -> Result<()> {
    ensure!(
        config.postgres_url.is_some() && config.s3_url.is_some(),
        "a control plane needs `postgres_url` and `s3_url`"
    );
    let stop = serve::stop_on_signal()?;
    let certificate = tls::server(&config)?;
    let unusable = || format!("cannot use {} as the data directory", config.data_dir.display());
    std::fs::create_dir_all(&config.data_dir).with_context(unusable)?;
    let _lock = data_dir::lock(&config.data_dir).with_context(unusable)?;
    let vault = credentials::control_vault(&config)?;

    let Some(control) = stop.run_until_cancelled(open_when_reachable(&config, vault)).await else { return Ok(()) };
    let control = control?;
    let for_clients = serve::listen(&config).await?;
    let for_hosts = TcpListener::bind(config.fleet_listen).await;
    let for_hosts = for_hosts.with_context(|| format!("cannot listen on {}", config.fleet_listen))?;

    let url = format!("{}://{}", if certificate.is_some() { "https" } else { "http" }, for_clients.main.local_addr()?);
    tracing::info!("ready on {url}, and for hosts on {}", for_hosts.local_addr()?);
    report::to_systemd(&[NotifyState::Ready, NotifyState::Status(&format!("Ready on {url}"))]);
    mayfly_control::serve(control, for_clients, for_hosts, certificate, stop).await
}

async fn open_when_reachable(config: &Config, vault: Vault) -> Result<std::sync::Arc<Control>> {
    loop {
        match Control::open(config.clone(), vault.clone(), credentials::ensure_admin_key).await {
            Err(error) if error.downcast_ref::<Error>().is_some_and(|error| error.code == Code::NotReady) => {
                tracing::warn!("waiting: {error}");
                tokio::time::sleep(RETRY_PAUSE).await;
            }
            opened => return opened,
        }
    }
}
