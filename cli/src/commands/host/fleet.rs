//! Running a fleet: its hosts, their tokens, and an update of one after another.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use mayfly_types::appliance::UpdateOptions;
use mayfly_types::{CreateJoinToken, FleetHost, HostState, JoinToken, SetDrain, wire_name};
use reqwest::Method;

use crate::args::time::seconds;
use crate::client::Client;
use crate::commands::host::appliance;
use crate::ui::print::{self, Printer};

const POLL: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Update {
    bundle: PathBuf,
    /// Update only this host (repeatable) [default: every host, by name]
    #[arg(long, value_name = "HOST")]
    only: Vec<String>,
    /// How long each host's sandboxes get to move or end
    #[arg(long, value_name = "TIME", value_parser = seconds, default_value = "1h")]
    wait: u64,
    /// Destroy the sandboxes that are left after that, instead of stopping
    #[arg(long)]
    interrupt: bool,
    /// Allow a downgrade
    #[arg(long)]
    force: bool,
    /// Go ahead although the new version could not resume some sandboxes
    #[arg(long)]
    strand: bool,
}

#[derive(Subcommand)]
pub enum Fleet {
    /// List the hosts
    Ls,
    /// Make a token with which hosts join
    Token {
        /// [default: 1d]
        #[arg(long, value_name = "TIME", value_parser = seconds)]
        expires_in: Option<u64>,
    },
    /// Revoke a token. The hosts that have joined with it stay
    RevokeToken { id: String },
    /// Stop placing sandboxes on a host, and move what can hibernate off it
    Drain {
        host: String,
        /// Place sandboxes on it again
        #[arg(long)]
        off: bool,
    },
    /// Give up on an unreachable host. Its sandboxes end, unless they are hibernated in the bucket
    Lost { host: String },
    /// Remove a host for good, and revoke its certificate
    Rm { host: String },
    /// Drain, update and reboot one appliance after another, and stop at the first that fails its trial
    Update(Update),
}

fn describe(hosts: &[FleetHost]) -> String {
    let row = |host: &FleetHost| {
        let drain = if host.draining { ", draining" } else { "" };
        [
            host.name.clone(),
            format!("{}{drain}", wire_name(&host.status)),
            host.sandboxes.to_string(),
            format!("{} of {}", host.promised_memory_mb, host.memory_mb),
            host.at_risk.to_string(),
            host.version.clone().unwrap_or_default(),
            print::age(host.last_contact_at),
        ]
    };
    print::table(["HOST", "STATUS", "SANDBOXES", "MEMORY", "AT RISK", "VERSION", "LAST CONTACT"], hosts.iter().map(row))
}

async fn list(client: &Client) -> Result<Vec<FleetHost>> {
    Ok(client.get(&["hosts"]).fetch().await?)
}

async fn set_drain(client: &Client, host: &str, draining: bool) -> Result<FleetHost> {
    Ok(client.call(Method::PUT, &["hosts", host, "drain"]).json(&SetDrain { draining }).fetch().await?)
}

impl Fleet {
    pub async fn run(self, client: &Client, out: Printer) -> Result<()> {
        let one = |host: &FleetHost| describe(std::slice::from_ref(host));
        match self {
            Self::Ls => out.show(&list(client).await?, |hosts| describe(hosts)),
            Self::Token { expires_in } => {
                let request = CreateJoinToken { expires_in_seconds: expires_in };
                let made: JoinToken = client.post(&["join-tokens"]).json(&request).fetch().await?;
                eprintln!("Token {} is good until {}. It is shown only now.", made.id, print::time(made.expires_at));
                out.show(&made, |made| made.token.clone())
            }
            Self::RevokeToken { id } => {
                Ok(client.call(Method::DELETE, &["join-tokens", &id]).send().await.map(drop)?)
            }
            Self::Drain { host, off } => out.show(&set_drain(client, &host, !off).await?, one),
            Self::Lost { host } => out.show(&client.post(&["hosts", &host, "lost"]).fetch().await?, one),
            Self::Rm { host } => Ok(client.call(Method::DELETE, &["hosts", &host]).send().await.map(drop)?),
            Self::Update(update) => update.run(client, out).await,
        }
    }
}

impl Update {
    async fn run(self, client: &Client, out: Printer) -> Result<()> {
        let mut hosts = list(client).await?;
        if let Some(unknown) = self.only.iter().find(|name| hosts.iter().all(|host| host.name != **name)) {
            anyhow::bail!("there is no host {unknown:?}");
        }
        hosts.retain(|host| {
            if self.only.is_empty() { host.status != HostState::Lost } else { self.only.contains(&host.name) }
        });
        ensure!(!hosts.is_empty(), "there is no host to update: this is not the address of a fleet with hosts");

        for host in &hosts {
            let stopped = || format!("the update has stopped at host {}, and no later host was touched", host.name);
            self.update(client, out, host).await.with_context(stopped)?;
        }
        Ok(())
    }

    /// A host whose update fails stays drained.
    async fn update(&self, client: &Client, out: Printer, host: &FleetHost) -> Result<()> {
        let on_host = client.on_host(&host.name);
        // So that a host which is no appliance, or is away, is not drained for nothing.
        on_host.get(&["host"]).send().await?;
        eprintln!("Updating {}", print::plain(&host.name));
        set_drain(client, &host.name, true).await?;
        let left = print::with_spinner("Waiting for its sandboxes", self.await_empty(client, &host.name)).await?;
        ensure!(left == 0 || self.interrupt, "{left} sandboxes still run on it: give a longer --wait, or --interrupt");

        let options = UpdateOptions { force: self.force, strand: self.strand };
        appliance::update(&on_host, out, &self.bundle, options, self.interrupt).await?;
        set_drain(client, &host.name, host.draining).await.map(drop)
    }

    /// Waits until no sandbox runs on a host, and gives how many still do when the time is over.
    async fn await_empty(&self, client: &Client, name: &str) -> Result<u64> {
        let began = Instant::now();
        loop {
            let running = list(client).await?.iter().filter(|host| host.name == name).map(|host| host.sandboxes).sum();
            if running == 0 || began.elapsed().as_secs() >= self.wait {
                return Ok(running);
            }
            tokio::time::sleep(POLL).await;
        }
    }
}
