//! The list of commands, and which code carries out each.

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand};
use mayfly_types::{Code, Wake};

use crate::client::connection::Connection;
use crate::client::{self, CallError, CallResult, Client};
use crate::commands::admin::{bench, identity, inspect, login, people, reports, tenancy, whoami};
use crate::commands::agent::{connections, models, runs, workflows};
use crate::commands::build::{repositories, templates, up};
use crate::commands::host::{appliance, fleet, pxe};
use crate::commands::job::flags::{Run, Shell};
use crate::commands::sandbox::session::COMMAND_NOT_FOUND;
use crate::commands::sandbox::{
    self, copy, drift, list, ports, receipts, remove, sandboxes, session, ssh, states, stats,
};
use crate::commands::storage::{backup, databases, kept, snapshots, volumes};
use crate::ui::help::Group;
use crate::ui::print::{self, Printer};

/// The headings under which the help lists the commands.
pub const GROUPS: [Group; 9] = [
    Group { heading: "Sandbox commands", names: "run create shell ls inspect stats lifecycle network rm receipt" },
    Group { heading: "Process and file commands", names: "exec ps attach kill cp logs diff" },
    Group { heading: "Access commands", names: "ssh ssh-config port-forward preview share" },
    Group { heading: "State commands", names: "fork pause resume hibernate wake snapshot volume db kept" },
    Group { heading: "Template and environment commands", names: "up prebuild check template repo" },
    Group { heading: "Agent commands", names: "agent workflow schedule connection model credits" },
    Group { heading: "Account commands", names: "login whoami key people org sso trust usage events" },
    Group { heading: "Host commands", names: "doctor audit resource drain store backup bench host fleet pxe" },
    Group { heading: "Other commands", names: "completions" },
];

/// Disposable microVMs, each destroyed with a receipt
#[derive(Parser)]
#[command(
    name = "mayfly",
    version,
    after_help = "`mayfly help COMMAND` explains a command. Times can be written as 90s or 1h, and sizes as 512M or 2G."
)]
pub struct Cli {
    #[command(flatten)]
    connection: Connection,
    /// Print JSON instead of tables
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Args)]
struct Several {
    #[arg(required = true)]
    sandboxes: Vec<String>,
}

impl Several {
    async fn post(self, client: &Client, action: &str, wake: Option<Wake>) -> Result<()> {
        let call = |id: &str| wake.iter().fold(client.post(&["sandboxes", id, action]), |call, wake| call.json(wake));
        Ok(client::each(&self.sandboxes, "Waiting for the sandbox", call).await?)
    }
}

#[derive(Subcommand)]
enum Command {
    /// Run a command in a new sandbox, then destroy it
    Run(Box<Run>),
    /// Create a sandbox and print its id
    Create(sandboxes::Create),
    /// Make a development environment from a repository or a directory, and print its id
    Up(up::Up),
    /// Build such an environment ahead
    Prebuild {
        #[command(flatten)]
        origin: up::Origin,
        /// Print the build's id, and do not wait for it
        #[arg(long)]
        no_wait: bool,
    },
    /// Say what of a devcontainer.json cannot be honoured
    Check {
        /// The file, or a repository's directory
        #[arg(default_value = ".")]
        path: std::path::PathBuf,
    },
    /// List sandboxes
    #[command(visible_alias = "list")]
    Ls(list::List),
    /// Describe a sandbox
    Inspect { sandbox: String },
    /// Show what sandboxes are using now
    Stats(stats::Stats),
    /// Run a command in a sandbox
    Exec(session::Exec),
    /// Open a shell in a sandbox, or in a new one that is destroyed on exit
    Shell(Shell),
    /// Open an SSH session in a sandbox
    Ssh(ssh::Ssh),
    /// Print the lines for ~/.ssh/config that let ssh, scp, rsync and editors reach ID.mayfly
    SshConfig,
    /// The ProxyCommand of those lines
    #[command(hide = true)]
    SshProxy { host: String, user: Option<String> },
    /// Make ports of a sandbox reachable on this machine
    PortForward(ports::Forward),
    /// List a sandbox's ports, or print a link to one
    Preview(ports::Preview),
    /// List a sandbox's commands
    Ps { sandbox: String },
    /// Follow a background command, with its input and signals
    Attach(session::Attach),
    /// Signal a background command
    Kill(sandboxes::Kill),
    /// Copy files and directories into or out of a sandbox
    Cp(copy::Copy),
    /// Print a sandbox's console
    Logs(sandboxes::Logs),
    /// Show or change what a sandbox may reach
    Network(sandboxes::Network),
    /// Show or change a sandbox's timers and owner
    Lifecycle(states::Timers),
    /// Make sandboxes from one as it is now, and print their ids
    Fork(states::Fork),
    /// Stop sandboxes' processors
    Pause(Several),
    /// Let paused sandboxes run again
    Resume(Several),
    /// Save sandboxes and release their machines
    Hibernate(Several),
    /// Wake hibernated sandboxes
    Wake {
        #[command(flatten)]
        several: Several,
        /// Boot from the disk, without the programs that were running
        #[arg(long)]
        cold: bool,
    },
    /// List what a sandbox holds that its template does not, and its uncommitted work
    Diff {
        sandbox: String,
        /// Print an environment's work as a patch, for `git apply`
        #[arg(long)]
        patch: bool,
    },
    /// Destroy sandboxes and print their receipts
    Rm(remove::Remove),
    /// Run AI agents, each in a sandbox of its own and on a budget
    #[command(subcommand)]
    Agent(runs::Agent),
    /// Manage named definitions of agent runs
    #[command(subcommand)]
    Workflow(workflows::Workflows),
    /// Start workflows by the clock
    #[command(subcommand)]
    Schedule(workflows::Schedules),
    /// Manage the APIs and MCP servers that runs and sandboxes call without holding their credentials
    #[command(subcommand)]
    Connection(connections::Connections),
    /// Manage the models that runs use
    #[command(subcommand)]
    Model(models::Models),
    /// Show the credits that pay for runs, or add to them
    Credits(models::Account),
    /// Build and manage templates
    #[command(subcommand)]
    Template(templates::Templates),
    /// Manage git repositories: their tokens, secrets and webhooks
    #[command(subcommand)]
    Repo(repositories::Repositories),
    /// Manage snapshots
    #[command(subcommand)]
    Snapshot(snapshots::Snapshots),
    /// Manage volumes
    #[command(subcommand)]
    Volume(volumes::Volumes),
    /// Manage PostgreSQL databases, their branches and their backups
    #[command(subcommand)]
    Db(databases::Databases),
    /// List your organization's snapshots, hibernated sandboxes, volumes and templates, with what each costs
    Kept {
        #[arg(long)]
        org: Option<String>,
    },
    /// Verify and tidy the host's store
    #[command(subcommand)]
    Store(kept::Store),
    /// Back up the supervisor while it runs
    Backup(backup::Backup),
    /// Print a sandbox's receipt, or list receipts
    Receipt(receipts::Receipts),
    /// Compare the ledger with the host; exits 1 unless clean
    Audit {
        /// First remove orphans, and retry what is draining
        #[arg(long)]
        repair: bool,
    },
    /// Tie things outside the host to a sandbox
    #[command(subcommand)]
    Resource(tenancy::Resources),
    /// Show who spent what
    Usage(reports::Usage),
    /// Show who did what
    Events(reports::Events),
    /// Manage API keys
    #[command(subcommand)]
    Key(tenancy::Keys),
    /// Manage the people of an organization
    #[command(subcommand)]
    People(people::People),
    /// Let other people use a sandbox, a snapshot, a volume, a database or a connection
    Share(people::Share),
    /// Manage organizations
    #[command(subcommand)]
    Org(tenancy::Orgs),
    /// Manage the OpenID Connect provider at which people sign in
    #[command(subcommand)]
    Sso(identity::Sso),
    /// Manage the rules under which CI jobs exchange their identity tokens for keys
    #[command(subcommand)]
    Trust(identity::Trust),
    /// Show drain mode, in which the host takes no new sandboxes, or turn it on or off
    Drain {
        #[arg(value_parser = ["on", "off"])]
        mode: Option<String>,
    },
    /// Provision and run an appliance
    #[command(subcommand)]
    Host(appliance::Host),
    /// Manage the hosts of a fleet
    #[command(subcommand)]
    Fleet(fleet::Fleet),
    /// Netboot appliances
    #[command(subcommand)]
    Pxe(pxe::Pxe),
    /// Check the connection and the supervisor's host
    Doctor,
    /// Time creates, commands and destroys, and show where the supervisor's time goes
    Bench(bench::Bench),
    /// Sign in, or check a key, and save the result for later commands
    Login(login::Login),
    /// Show which supervisor, organization and key are in use
    Whoami,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a directory
    #[command(hide = true)]
    Manual { directory: std::path::PathBuf },
}

impl Cli {
    /// Tells whether this program's exit code is that of a command in a sandbox.
    pub fn runs_a_command(&self) -> bool {
        matches!(self.command, Command::Run(_) | Command::Exec(_) | Command::Shell(_) | Command::Attach(_))
    }
}

/// Gives the exit code for a command in a sandbox. One that does not exist gives what a shell would.
fn exit_code(outcome: CallResult<u8>) -> Result<u8> {
    match outcome {
        Ok(code) => Ok(code),
        Err(CallError::Refused(refusal)) if refusal.code == Code::CommandNotFound => {
            print::error(&refusal);
            Ok(COMMAND_NOT_FOUND)
        }
        Err(CallError::Failed(cause)) => Err(cause),
        Err(error) => Err(error.into()),
    }
}

/// Carries out a command, and gives the exit code.
pub async fn run(Cli { connection, json, command }: Cli) -> Result<u8> {
    let out = Printer { json };
    let connect = || Client::new(connection.clone().or_saved()?);
    match command {
        Command::Run(run) => return exit_code(run.run(&connect()?).await),
        Command::Exec(exec) => return exit_code(exec.run(&connect()?, out).await),
        Command::Shell(shell) => return exit_code(shell.run(&connect()?).await),
        Command::Attach(attach) => return exit_code(attach.run(&connect()?).await),
        Command::Rm(remove) => return remove.run(&connect()?, out).await,
        Command::Store(store) => return store.run(&connect()?, out).await,
        Command::Audit { repair } => return inspect::audit(&connect()?, out, repair).await,
        Command::Doctor => return inspect::doctor(connect(), out).await,
        Command::Create(create) => create.run(&connect()?, out).await,
        Command::Up(up) => up.run(&connect()?, out).await,
        Command::Prebuild { origin, no_wait } => origin.prebuild(&connect()?, out, no_wait).await,
        Command::Check { path } => up::check(path, out),
        Command::Template(templates) => templates.run(&connect()?, out).await,
        Command::Agent(agent) => agent.run(&connect()?, out).await,
        Command::Workflow(workflows) => workflows.run(&connect()?, out).await,
        Command::Schedule(schedules) => schedules.run(&connect()?, out).await,
        Command::Connection(connections) => connections.run(&connect()?, out).await,
        Command::Model(models) => models.run(&connect()?, out).await,
        Command::Credits(account) => account.run(&connect()?, out).await,
        Command::Repo(repositories) => repositories.run(&connect()?, out).await,
        Command::Ls(list) => list.run(&connect()?, out).await,
        Command::Inspect { sandbox } => sandbox::inspect::inspect(&connect()?, out, &sandbox).await,
        Command::Stats(stats) => stats.run(&connect()?, out).await,
        Command::Whoami => whoami::whoami(&connect()?, out).await,
        Command::Ps { sandbox } => sandboxes::processes(&connect()?, out, &sandbox).await,
        Command::Kill(kill) => kill.run(&connect()?).await,
        Command::Cp(copy) => copy.run(&connect()?).await,
        Command::Logs(logs) => logs.run(&connect()?).await,
        Command::Network(network) => network.run(&connect()?, out).await,
        Command::Ssh(ssh) => Err(ssh.run(&connection)),
        Command::Diff { sandbox, patch: true } => drift::patch(&connect()?, &sandbox).await,
        Command::Diff { sandbox, patch: false } => drift::show(&connect()?, out, &sandbox).await,
        Command::SshConfig => ssh::config(),
        Command::SshProxy { host, user } => ssh::proxy(&connect()?, &host, user.as_deref()).await,
        Command::PortForward(forward) => forward.run(&connect()?).await,
        Command::Preview(preview) => preview.run(&connect()?, out).await,
        Command::Lifecycle(timers) => timers.run(&connect()?, out).await,
        Command::Fork(fork) => fork.run(&connect()?, out).await,
        Command::Pause(several) => several.post(&connect()?, "pause", None).await,
        Command::Resume(several) => several.post(&connect()?, "resume", None).await,
        Command::Hibernate(several) => several.post(&connect()?, "hibernate", None).await,
        Command::Wake { several, cold } => several.post(&connect()?, "wake", Some(Wake { cold })).await,
        Command::Snapshot(snapshots) => snapshots.run(&connect()?, out).await,
        Command::Volume(volumes) => volumes.run(&connect()?, out).await,
        Command::Db(databases) => databases.run(&connect()?, out).await,
        Command::Kept { org } => kept::list(&connect()?, out, org).await,
        Command::Backup(backup) => backup.run(&connect()?).await,
        Command::Receipt(receipts) => receipts.run(&connect()?, out).await,
        Command::Resource(resources) => resources.run(&connect()?, out).await,
        Command::Usage(usage) => usage.run(&connect()?, out).await,
        Command::Events(events) => events.run(&connect()?, out).await,
        Command::Key(keys) => keys.run(&connect()?, out).await,
        Command::People(people) => people.run(&connect()?, out).await,
        Command::Share(share) => share.run(&connect()?, out).await,
        Command::Org(orgs) => orgs.run(&connect()?, out).await,
        Command::Sso(sso) => sso.run(&connect()?, out).await,
        Command::Trust(trust) => trust.run(&connect()?, out).await,
        Command::Drain { mode } => inspect::drain(&connect()?, out, mode.map(|mode| mode == "on")).await,
        Command::Host(host) => host.run(connect, out).await,
        Command::Fleet(fleet) => fleet.run(&connect()?, out).await,
        Command::Pxe(pxe) => pxe.run().await,
        Command::Bench(bench) => bench.run(&connect()?, out).await,
        Command::Login(login) => login.run(connection).await,
        Command::Manual { directory } => clap_mangen::generate_to(Cli::command(), &directory)
            .with_context(|| format!("cannot write into {}", directory.display())),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "mayfly", &mut script);
            print::line(String::from_utf8_lossy(&script))
        }
    }
    .map(|()| 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reference_is_current() {
        mayfly_reference::check("cli.md", &mayfly_reference::cli(&Cli::command()));
    }

    /// Its value would be taken for the global one's, and could send the API key to another server.
    #[test]
    fn no_argument_has_the_id_of_a_global_one() {
        let cli = Cli::command();
        let mut commands: Vec<_> = cli.get_subcommands().collect();
        while let Some(command) = commands.pop() {
            for argument in command.get_arguments() {
                assert!(
                    cli.get_arguments().all(|global| global.get_id() != argument.get_id()),
                    "{command}: {}",
                    argument.get_id()
                );
            }
            commands.extend(command.get_subcommands());
        }
    }
}
