//! Creating sandboxes, and their commands, consoles and network policies.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use clap::Args;
use futures_util::TryStreamExt;
use mayfly_types::{AttachVolume, CreateSandbox, Mib, NetworkPolicy, Process, Sandbox, SendSignal, Signal, wire_name};
use reqwest::Method;

use crate::args::env_file::{self, EnvFile};
use crate::args::groups::{Policy, WithDatabase};
use crate::args::size;
use crate::args::time::seconds;
use crate::args::values::{self, pair, variable};
use crate::client::Client;
use crate::ui::print::{self, Printer};

pub const CREATING: &str = "Creating the sandbox; the first of each size boots its template";

#[derive(Args)]
pub struct Create {
    /// A name, which serves wherever its id does
    #[arg(long)]
    name: Option<String>,
    /// NAME or NAME@DIGEST. Its sizes are the defaults [default: base]
    #[arg(long)]
    template: Option<String>,
    /// Virtual processors [default: 1]
    #[arg(long, value_name = "COUNT")]
    cpu: Option<u64>,
    /// [default: 512]
    #[arg(long, visible_alias = "memory", value_name = "SIZE", value_parser = size::mib)]
    memory_mb: Option<Mib>,
    /// [default: 4096]
    #[arg(long, visible_alias = "disk", value_name = "SIZE", value_parser = size::mib)]
    disk_mb: Option<Mib>,
    /// Destroy it after this long idle [default: 300]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    ttl: Option<u64>,
    /// Destroy it after this long, busy or not
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    max_lifetime: Option<u64>,
    /// A variable for every command; NAME alone copies yours (repeatable)
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<(String, String)>,
    /// A variable of yours, copied for every command, whose value is a secret (repeatable)
    #[arg(long, value_name = "NAME", value_parser = variable)]
    secret_env: Vec<(String, String)>,
    /// A file of variables, one to a line; --env overrides them (repeatable)
    #[arg(long, value_name = "FILE", value_parser = env_file::read)]
    env_file: Vec<EnvFile>,
    /// The same, for variables whose values are secrets (repeatable)
    #[arg(long, value_name = "FILE", value_parser = env_file::read)]
    secret_env_file: Vec<EnvFile>,
    /// A label (repeatable)
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = pair)]
    metadata: Vec<(String, String)>,
    #[command(flatten)]
    policy: Policy,
    /// Hibernate it when idle, instead of destroying it
    #[arg(long)]
    persistent: bool,
    /// Open its previews to anybody who has their URLs
    #[arg(long)]
    public: bool,
    /// Start as this snapshot was
    #[arg(long, value_name = "SNAPSHOT")]
    from_snapshot: Option<String>,
    /// Boot from the snapshot's disk, without the programs that were running
    #[arg(long, requires = "from_snapshot")]
    cold: bool,
    /// Attach a volume, or a copy of it, at /mnt/NAME by default (repeatable)
    #[arg(short, long, value_name = "NAME[:PATH][:ro|:copy]", value_parser = values::attachment)]
    volume: Vec<AttachVolume>,
    /// Who to ask about it [default: your key's name]
    #[arg(long)]
    owner: Option<String>,
    /// Let its code call a connection through its gateway (repeatable)
    #[arg(long, value_name = "NAME[:RULE,...]", value_parser = values::grant)]
    connection: Vec<mayfly_types::Grant>,
    /// The most calls that it may make to its connections
    #[arg(long, value_name = "COUNT")]
    max_connection_calls: Option<u64>,
    /// The Host header that its previews get. ${PORT} stands for the port
    #[arg(long, value_name = "HOST")]
    preview_host: Option<String>,
    /// Let its code call a model through its gateway, with no key (repeatable)
    #[arg(long, value_name = "NAME", requires = "budget")]
    model: Vec<String>,
    /// The most that calls through its gateway may cost, such as 0.50
    #[arg(long, value_name = "AMOUNT", value_parser = values::money)]
    budget: Option<mayfly_types::Micros>,
    #[command(flatten)]
    database: WithDatabase,
    /// A label that its host must have, such as host=NAME in a fleet (repeatable)
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    host_label: Vec<(String, String)>,
}

impl Create {
    pub fn request(self) -> CreateSandbox {
        CreateSandbox {
            name: self.name,
            template: self.template,
            cpu: self.cpu,
            memory_mb: self.memory_mb,
            disk_mb: self.disk_mb,
            ttl_seconds: self.ttl,
            max_lifetime_seconds: self.max_lifetime,
            heartbeat_seconds: None,
            env: env_file::merged(self.env_file, self.env).collect(),
            secret_env: env_file::merged(self.secret_env_file, self.secret_env).collect(),
            metadata: BTreeMap::from_iter(self.metadata),
            network: self.policy.chosen(),
            on_idle: None,
            persistent: self.persistent.then_some(true),
            from_snapshot: self.from_snapshot,
            cold: self.cold.then_some(true),
            volumes: self.volume,
            previews: self.public.then_some(mayfly_types::Visibility::Public),
            owner: self.owner,
            connections: self.connection,
            max_connection_calls: self.max_connection_calls,
            preview_host: self.preview_host,
            models: self.model,
            max_cost_micros: self.budget,
            database: self.database.chosen(),
            host_labels: BTreeMap::from_iter(self.host_label),
        }
    }

    pub async fn run(self, client: &Client, out: Printer) -> Result<()> {
        let call = client.post(&["sandboxes"]).json(&self.request());
        let sandbox: Sandbox = print::with_spinner(CREATING, call.fetch()).await?;
        out.show(&sandbox, |sandbox| sandbox.id.to_string())
    }
}

pub async fn processes(client: &Client, out: Printer, sandbox: &str) -> Result<()> {
    let processes: Vec<Process> = client.get(&["sandboxes", sandbox, "processes"]).fetch().await?;
    let row = |process: &Process| {
        let state = process.exit.as_ref().map_or("running".into(), |exit| format!("exited {}", exit.exit_code));
        [
            process.id.to_string(),
            process.pid.to_string(),
            state,
            print::time(process.started_at),
            format!("{:.80}", process.command),
        ]
    };
    out.show(&processes, |all| print::table(["ID", "PID", "STATE", "STARTED", "COMMAND"], all.iter().map(row)))
}

#[derive(Args)]
pub struct Kill {
    sandbox: String,
    process: String,
    /// A name or number. KILL reaches every descendant
    #[arg(short, long, default_value = "KILL")]
    signal: String,
}

impl Kill {
    pub async fn run(self, client: &Client) -> Result<()> {
        let signal = self.signal.parse().map_or(Signal::Name(self.signal), Signal::Number);
        let path = ["sandboxes", &self.sandbox, "processes", &self.process, "signal"];
        client.post(&path).json(&SendSignal { signal }).send().await?;
        Ok(())
    }
}

#[derive(Args)]
pub struct Logs {
    sandbox: String,
    /// Go on until the sandbox ends
    #[arg(short, long)]
    follow: bool,
}

impl Logs {
    pub async fn run(self, client: &Client) -> Result<()> {
        let call = client.get(&["sandboxes", &self.sandbox, "logs"]).query(&[("follow", self.follow)]);
        if !self.follow {
            return call.send().await?.text().await?.lines().try_for_each(|line| print::line(print::plain(line)));
        }
        let mut events = call.events().await?;
        while let Some(event) = events.try_next().await? {
            let data: serde_json::Value = serde_json::from_str(&event.data)?;
            let Some(line) = data["line"].as_str() else { bail!("the supervisor sent an event with no line") };
            print::line(print::plain(line))?;
        }
        Ok(())
    }
}

#[derive(Args)]
pub struct Network {
    sandbox: String,
    /// Allow every public address
    #[arg(long, conflicts_with_all = ["no_network", "allow"])]
    open: bool,
    #[command(flatten)]
    policy: Policy,
}

impl Network {
    pub async fn run(self, client: &Client, out: Printer) -> Result<()> {
        let path = ["sandboxes", &self.sandbox, "network"];
        let policy: NetworkPolicy = match self.policy.chosen().or(self.open.then(NetworkPolicy::default)) {
            Some(policy) => client.call(Method::PUT, &path).json(&policy).fetch().await?,
            None => client.get(&path).fetch().await?,
        };
        out.show(&policy, |policy| {
            format!("{} {}", wire_name(&policy.egress), policy.allow.join(" ")).trim_end().into()
        })
    }
}
