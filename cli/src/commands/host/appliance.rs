//! Running an appliance without a shell.

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};
use mayfly_types::appliance::{HostChange, HostConfigText, HostStatus, JournalFilter, Reboot, Reset, UpdateOptions};
use mayfly_types::{Code, Drain};
use reqwest::Method;

use crate::client::{Call, CallError, CallResult, Client};
use crate::commands::admin::inspect;
use crate::commands::host::provision;
use crate::transfer::archives;
use crate::ui::print::{self, Printer};
use crate::ui::terminal;

/// Two boots of a large server, and a trial that times out between them.
const REBOOT_TIMEOUT: Duration = Duration::from_secs(45 * 60);

#[derive(Args)]
pub struct Rebooting {
    /// Go ahead although that destroys running sandboxes
    #[arg(long)]
    interrupt: bool,
    /// Return at once, instead of waiting for the host to be ready again
    #[arg(long)]
    no_wait: bool,
}

#[derive(Subcommand)]
pub enum Host {
    /// Show what the console shows
    Status,
    /// Print the journal
    Logs {
        /// Only this unit's, such as mayflyd
        #[arg(short, long)]
        unit: Option<String>,
        /// Only those about this sandbox
        #[arg(long, value_name = "ID")]
        sandbox: Option<String>,
        /// How many of the latest lines [default: 200]
        #[arg(short = 'n', long)]
        lines: Option<u64>,
        /// Go on as more are written
        #[arg(short, long)]
        follow: bool,
    },
    /// Print the configuration less its secrets, or replace it with a file
    Config { file: Option<PathBuf> },
    /// Stop taking new sandboxes, or with `off` take them again
    Drain {
        #[arg(value_parser = ["on", "off"], default_value = "on")]
        mode: String,
    },
    /// Install a signed bundle, reboot into it, and report whether it stayed
    Update {
        bundle: PathBuf,
        /// Allow a downgrade
        #[arg(long)]
        force: bool,
        /// Go ahead although the new version could not resume some sandboxes, instead of being asked
        #[arg(long)]
        strand: bool,
        /// Only install it. The next boot tries it
        #[arg(long)]
        no_reboot: bool,
        #[command(flatten)]
        rebooting: Rebooting,
    },
    /// Add a built-in template from its signed pack, which is in an image's `packs` directory
    AddPack { pack: PathBuf },
    /// Remove the pack that was added for a template
    RemovePack { template: String },
    /// Go back to the version before
    Rollback(Rebooting),
    /// Reboot
    Reboot(Rebooting),
    /// Destroy every sandbox, and erase all keys, receipts and stored data
    Reset {
        /// Start again with this configuration instead of the present one
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// The host's name, instead of being asked to confirm
        #[arg(long, value_name = "HOSTNAME")]
        confirm: Option<String>,
        /// Go ahead although that forgets outside resources which are still there
        #[arg(long)]
        force: bool,
    },
    /// Save the journal, the audit and a description of the machine
    SupportBundle {
        #[arg(default_value = "mayfly-support.tar.zst")]
        file: PathBuf,
    },
    /// Print the appliance's certificate authority, for SDKs and browsers to trust
    Ca,
    /// Print the key that opens the encrypted data partition when the TPM does not
    RecoveryKey,
    /// Check a configuration file
    CheckConfig { file: PathBuf },
    /// Sign configuration files, each into FILE.sig
    SignConfig {
        #[arg(required = true)]
        files: Vec<PathBuf>,
        /// The `config.key` that the image was built with
        #[arg(long, value_name = "FILE")]
        key: PathBuf,
    },
    /// Make an admin key, and its hash for a configuration
    NewKey,
}

impl Host {
    pub async fn run(self, connect: impl Fn() -> Result<Client>, out: Printer) -> Result<()> {
        match self {
            Self::CheckConfig { file } => provision::check_config(&file, out),
            Self::SignConfig { files, key } => provision::sign_config(&files, &key),
            Self::NewKey => provision::new_key(out),
            Self::Status => out.show(&status(&connect()?).await?, describe),
            Self::Drain { mode } => inspect::drain(&connect()?, out, Some(mode == "on")).await,
            Self::Ca => print_text(connect()?.get(&["host", "ca"])).await,
            Self::RecoveryKey => print_text(connect()?.get(&["host", "recovery-key"])).await,
            Self::Logs { unit, sandbox, lines, follow } => {
                print_text(connect()?.get(&["host", "logs"]).query(&JournalFilter { unit, sandbox, lines, follow }))
                    .await
            }
            Self::Config { file: None } => out
                .show(&connect()?.get(&["host", "config"]).fetch::<HostConfigText>().await?, |config| {
                    config.toml.clone()
                }),
            Self::Config { file: Some(file) } => {
                let request = provision::read_signed(&file)?;
                let call = connect()?.call(Method::PUT, &["host", "config"]).json(&request);
                out.show(&print::with_spinner("Configuring", call.fetch()).await?, message)
            }
            Self::SupportBundle { file } => {
                let call = connect()?.get(&["host", "support-bundle"]);
                let bytes = print::with_spinner("Collecting", call.send()).await?.bytes().await?;
                std::fs::write(&file, bytes).with_context(|| format!("cannot write {}", file.display()))?;
                print::line(file.display())
            }
            Self::Update { bundle, force, strand, no_reboot, rebooting } => {
                let client = connect()?;
                // A host that can run no sandbox has no count, and needs the update most.
                if !no_reboot
                    && !rebooting.interrupt
                    && let Ok(Drain { sandboxes, persistent, .. }) = client.get(&["drain"]).fetch().await
                    && let count @ 1.. = sandboxes.saturating_sub(persistent)
                {
                    bail!(
                        "the reboot would destroy the sandboxes that run ({count}): drain the host first, or give --interrupt"
                    );
                }
                let change = upload(&client, &bundle, force, strand).await?;
                if no_reboot {
                    return out.show(&change, message);
                }
                eprintln!("{}", message(&change));
                rebooting.run(&client, out, "reboot", Some(change)).await
            }
            Self::AddPack { pack } => out.show(&add_pack(&connect()?, &pack).await?, message),
            Self::RemovePack { template } => {
                let call = connect()?.call(Method::DELETE, &["host", "packs", &template]);
                out.show(&call.fetch().await?, message)
            }
            Self::Rollback(rebooting) => rebooting.run(&connect()?, out, "rollback", None).await,
            Self::Reboot(rebooting) => rebooting.run(&connect()?, out, "reboot", None).await,
            Self::Reset { config, confirm, force } => reset(&connect()?, out, config, confirm, force).await,
        }
    }
}

async fn status(client: &Client) -> CallResult<HostStatus> {
    client.get(&["host"]).timeout(Duration::from_secs(30)).fetch().await
}

fn describe(status: &HostStatus) -> String {
    print::table(["", ""], status.facts().into_iter().map(|(name, value)| [name.into(), value]))
}

fn message(change: &HostChange) -> String {
    print::plain(&change.message)
}

async fn print_text(call: Call) -> Result<()> {
    let mut response = call.send().await?;
    while let Some(bytes) = response.chunk().await? {
        std::io::stdout().write_all(&bytes)?;
    }
    Ok(())
}

async fn add_pack(client: &Client, pack: &Path) -> CallResult<HostChange> {
    // So that a wrong key or host is known before the upload.
    status(client).await?;
    archives::upload(client.post(&["host", "packs"]), pack).await
}

async fn upload(client: &Client, bundle: &Path, force: bool, strand: bool) -> Result<HostChange> {
    // So that a wrong key or host is known before the upload.
    status(client).await?;
    let send =
        |strand| archives::upload(client.post(&["host", "update"]).query(&UpdateOptions { force, strand }), bundle);
    match send(strand).await {
        Err(error) if error.code() == Some(Code::WouldStrand) && std::io::stdin().is_terminal() => {
            eprintln!("{}", print::plain(&error.to_string()));
            ensure!(terminal::confirm("Update all the same?")?, "nothing was changed");
            Ok(send(true).await?)
        }
        sent => Ok(sent?),
    }
}

/// Updates a host, reboots it, and fails unless the new version has passed its trial.
pub async fn update(
    client: &Client,
    out: Printer,
    bundle: &Path,
    options: UpdateOptions,
    interrupt: bool,
) -> Result<()> {
    let change = upload(client, bundle, options.force, options.strand).await?;
    eprintln!("{}", message(&change));
    Rebooting { interrupt, no_wait: false }.run(client, out, "reboot", Some(change)).await
}

impl Rebooting {
    /// `earlier` is an update that the reboot is for.
    async fn run(self, client: &Client, out: Printer, route: &str, earlier: Option<HostChange>) -> Result<()> {
        let before = status(client).await?;
        let change: HostChange =
            client.post(&["host", route]).json(&Reboot { interrupt: self.interrupt }).fetch().await?;
        if self.no_wait || !change.rebooting {
            return out.show(&change, message);
        }
        eprintln!("{}", message(&change));
        let after = print::with_spinner("Waiting for the host", back(client, &before)).await?;
        out.show(&after, describe)?;
        if let Some(wanted) = earlier.unwrap_or(change).version.filter(|wanted| *wanted != after.version) {
            bail!(
                "version {wanted} failed, and the host went back to {}: `mayfly host logs -u mayfly-boot-check` says why",
                after.version
            );
        }
        ensure!(after.state == "ready", "the host is back, and is not ready");
        Ok(())
    }
}

/// Waits for a later boot that is no longer on trial, and has come to an end either way.
async fn back(client: &Client, before: &HostStatus) -> Result<HostStatus> {
    let began = Instant::now();
    loop {
        tokio::time::sleep(Duration::from_secs(2)).await;
        let last = match status(client).await {
            Ok(now) => {
                let is_good = now
                    .installed
                    .iter()
                    .all(|one| one.version != now.version || one.standing == mayfly_types::appliance::Standing::Good);
                if now.boot_id != before.boot_id && is_good && (now.state == "ready" || now.state.starts_with("failed"))
                {
                    return Ok(now);
                }
                now.state
            }
            // A host that runs from memory comes back as another.
            Err(error)
                if matches!(error, CallError::WrongCertificate(_)) || error.code() == Some(Code::Unauthorized) =>
            {
                return Err(error).context("the host is back, and needs a new login");
            }
            Err(error) => format!("{error:#}"),
        };
        ensure!(
            began.elapsed() < REBOOT_TIMEOUT,
            "the host is not back after {} minutes ({last}): see its console",
            REBOOT_TIMEOUT.as_secs() / 60
        );
    }
}

async fn reset(
    client: &Client,
    out: Printer,
    config: Option<PathBuf>,
    confirmed: Option<String>,
    force: bool,
) -> Result<()> {
    let given = config.map(|file| provision::read_signed(&file)).transpose()?;
    let (toml, signature) = given.map_or((None, None), |given| (Some(given.toml), given.signature));
    let hostname = match confirmed {
        Some(name) => name,
        None => {
            let name = status(client).await?.hostname;
            ensure!(
                std::io::stdin().is_terminal(),
                "this erases everything on the host: give --confirm {}",
                print::plain(&name)
            );
            ensure!(
                terminal::confirm(&format!("Erase all sandboxes, keys and data on {}?", print::plain(&name)))?,
                "nothing was changed"
            );
            name
        }
    };
    out.show(
        &print::with_spinner(
            "Resetting",
            client.post(&["host", "reset"]).json(&Reset { hostname, toml, signature, force }).fetch(),
        )
        .await?,
        message,
    )
}
