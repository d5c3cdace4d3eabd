//! The supervisor: reads its configuration, wires the parts together and serves.

mod credentials;
mod data_dir;
mod logging;
mod settings;

use std::process::ExitCode;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use clap::{CommandFactory, FromArgMatches, Parser};
use mayfly_api::Backend;
use mayfly_ledger::Ledger;
use mayfly_sandbox::{Host, Sandboxes};
use mayfly_tenancy::Tenancy;
use mayfly_types::config::Config;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::data_dir::DataDir;
use crate::settings::Settings;

/// The Mayfly supervisor
#[derive(Parser)]
#[command(name = "mayflyd", version)]
enum Command {
    /// Serve the API in the foreground
    Serve(Settings),
    /// Check the settings, and print them all as TOML
    Config(Settings),
    /// Print the API's OpenAPI document
    Openapi,
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("mayflyd: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    let matches = Command::command().get_matches();
    let given = matches.subcommand().context("no command was given")?.1;
    match Command::from_arg_matches(&matches)? {
        Command::Openapi => println!("{}", mayfly_api::openapi().to_pretty_json()?),
        Command::Config(settings) => print!("{}", toml::to_string(&settings.resolve(given)?)?),
        Command::Serve(settings) => {
            let config = settings.resolve(given)?;
            logging::start(config.log_format);
            prepare_process()?;
            let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
            let served = runtime.block_on(serve(config));
            // A name lookup or a stuck filesystem must not hold up the exit.
            runtime.shutdown_timeout(std::time::Duration::from_secs(2));
            served?;
        }
    }
    Ok(())
}

fn prepare_process() -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "the supervisor must run as root: it makes namespaces and cgroups");
    rustix::process::umask(0o077.into());
    // Each sandbox takes about ten descriptors.
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })
        .context("cannot raise the limit on descriptors")?;
    // glibc would keep large buffers after their requests, in one arena for each thread that ever ran.
    #[cfg(target_env = "gnu")]
    // SAFETY: takes integers, and no other thread exists yet.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
    Ok(())
}

fn stop_on_signal() -> Result<CancellationToken> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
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

async fn serve(mut config: Config) -> Result<()> {
    let (stop, tls) = (stop_on_signal()?, credentials::tls(&config)?);
    let data = DataDir::claim(&config.data_dir)?;
    config.data_dir = data.path.clone();
    let listener = tokio::net::TcpListener::bind(config.listen).await;
    let listener = listener.with_context(|| format!("cannot listen on {}", config.listen))?;
    let url = format!("{}://{}", if tls.is_some() { "https" } else { "http" }, listener.local_addr()?);
    let ledger = Ledger::open(&data.path.join("ledger.db"))?;
    if let Err(error) = ledger.replenish().await {
        tracing::warn!("cannot reserve space in the ledger: {error}");
    }
    let (vault, clock) = (credentials::vault(&config, &ledger).await?, mayfly_ledger::system_clock());
    let tenancy = Arc::new(Tenancy::new(ledger.clone(), vault.clone(), clock.clone()));
    tenancy.bootstrap(|secret| data.write_admin_key(secret).map_err(mayfly_types::Error::internal)).await?;

    let backend = Arc::new(Backend { tenancy, sandboxes: OnceLock::new() });
    let api = tokio::spawn(mayfly_api::serve(listener, tls, backend.clone(), stop.clone()));
    let host = Host::open(config, &data.instance, ledger, vault, clock).await?;
    let served = async {
        let started = Sandboxes::start(host.clone(), &stop).await?;
        let sandboxes = backend.sandboxes.get_or_init(|| started);
        let accelerator = mayfly_types::wire_name(&sandboxes.ready().accelerator);
        tracing::info!(instance = %data.instance, accelerator, "ready on {url}");
        api.await?;
        sandboxes.stop().await
    }
    .await;
    let closed = host.close().await;
    if let (Err(_), Err(error)) = (&served, &closed) {
        tracing::error!("{error:#}");
    }
    served.and(closed)
}
