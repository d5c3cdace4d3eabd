//! From a repository or a directory to a prebuild, and from that to an environment.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use mayfly_types::{Build, Code, CreateEnvironment, DevEnvironment, Link, Prebuild, PrebuildDirectory};
use serde::Serialize;

use crate::client::Client;
use crate::commands::build::builds;
use crate::commands::sandbox::{ports, sandboxes};
use crate::transfer::{archives, pack};
use crate::ui::print::{self, Printer};

#[derive(Args)]
pub struct Origin {
    /// A directory, a registered repository's name, or a clone URL
    #[arg(default_value = ".")]
    repository: String,
    /// A branch, a tag, a whole commit id, or pull/NUMBER [default: the default branch]
    #[arg(long = "ref", value_name = "REF")]
    reference: Option<String>,
    /// The path of the devcontainer.json within it
    #[arg(long, value_name = "PATH")]
    config: Option<String>,
    /// Build even if nothing has changed, with newer images and no cached layer
    #[arg(long)]
    rebuild: bool,
}

fn directory_name(directory: &Path) -> Result<String> {
    let whole = directory.canonicalize().with_context(|| format!("cannot find {}", directory.display()))?;
    Ok(whole.file_name().context("the root directory cannot be a workspace")?.to_string_lossy().into())
}

impl Origin {
    async fn order(self, client: &Client) -> Result<Build> {
        let Self { repository, reference, config, rebuild } = self;
        if !repository.starts_with(['.', '/']) {
            let request = Prebuild {
                repository: repository.clone(),
                reference: reference.clone(),
                config: config.clone(),
                rebuild,
            };
            match client.post(&["prebuilds"]).json(&request).fetch().await {
                // A registered repository comes before a directory of its name, which is often a clone of it.
                Err(error)
                    if error.code() == Some(Code::NotFound)
                        && reference.is_none()
                        && Path::new(&repository).is_dir() => {}
                ordered => return Ok(ordered?),
            }
        }
        ensure!(reference.is_none(), "a directory is sent as it is: --ref needs a repository's name or URL");
        let query = PrebuildDirectory { name: directory_name(repository.as_ref())?, config, rebuild };
        let tar = archives::body(pack::workspace(repository.as_ref())?.into()).await?;
        Ok(client.post(&["prebuilds", "directory"]).query(&query).body(tar).fetch().await?)
    }

    /// Another user, or a webhook, may be waiting for the same commit.
    async fn build(self, client: &Client) -> Result<Build> {
        let build = self.order(client).await?;
        let is_ours = build.source.is_none();
        builds::finish(client, build, is_ours).await
    }

    pub async fn prebuild(self, client: &Client, out: Printer, no_wait: bool) -> Result<()> {
        match no_wait {
            true => out.show(&self.order(client).await?, |build| build.id.clone()),
            false => out.show(&self.build(client).await?, builds::result),
        }
    }
}

#[derive(Args)]
#[command(
    mut_arg("template", |flag| flag.hide(true)),
    mut_arg("from_snapshot", |flag| flag.hide(true)),
    mut_arg("cold", |flag| flag.hide(true)),
    mut_arg("disk_mb", |flag| flag.hide(true)),
    mut_arg("persistent", |flag| flag.hide(true)),
    mut_arg("cpu", |flag| flag.help("Virtual processors [default: the definition's]")),
    mut_arg("memory_mb", |flag| flag.help("[default: the definition's]")),
    mut_arg("ttl", |flag| flag.help("Hibernate it after this long idle [default: 1800]")),
)]
pub struct Up {
    #[command(flatten)]
    origin: Origin,
    #[command(flatten)]
    sandbox: sandboxes::Create,
    /// Destroy it when idle, instead of hibernating it
    #[arg(long, conflicts_with = "persistent")]
    ephemeral: bool,
}

#[derive(Serialize)]
struct Started {
    #[serde(flatten)]
    environment: DevEnvironment,
    /// A link to each of the environment's ports, if the host has previews.
    links: Vec<Link>,
}

impl Up {
    /// Makes the environment. Only its id goes to standard output.
    pub async fn run(self, client: &Client, out: Printer) -> Result<()> {
        let build = self.origin.build(client).await?;
        let mut sandbox = self.sandbox.request();
        sandbox.persistent = sandbox.persistent.or(self.ephemeral.then_some(false));
        let call = client.post(&["environments"]).json(&CreateEnvironment { build: build.id, sandbox });
        let environment: DevEnvironment = print::with_spinner("Creating the environment", call.fetch()).await?;
        let id = environment.sandbox.id.clone();
        let run_as = environment.sandbox.run_as.clone();
        let mut links = Vec::new();
        let mut notes: Vec<_> =
            environment.warnings.iter().map(|warning| ["warning".into(), warning.clone()]).collect();
        for port in &environment.ports {
            let way = match ports::link(client, &environment.sandbox, *port, None).await {
                Ok(link) => {
                    let url = link.url.clone();
                    links.push(link);
                    url
                }
                Err(error) if error.code() == Some(Code::Unsupported) => {
                    format!("mayfly port-forward {id} {port}")
                }
                Err(error) => format!("{error:#}"),
            };
            notes.push([format!("port {port}"), way]);
        }
        let user = run_as.user.as_deref().and_then(|user| user.split(':').next()).unwrap_or("root");
        notes.push(["shell".into(), format!("mayfly shell {id}")]);
        notes.push([
            "editor".into(),
            format!("code --remote ssh-remote+{user}@{id}.mayfly {}", run_as.workdir.unwrap_or_default()),
        ]);
        if !out.json {
            eprintln!("{}", print::table(["", ""], notes));
        }
        out.show(&Started { environment, links }, |_| id.to_string())
    }
}

/// Reads a devcontainer.json here, with no supervisor, and prints its warnings.
pub fn check(path: PathBuf, out: Printer) -> Result<()> {
    let usual = mayfly_devcontainer::PLACES.map(|place| path.join(place));
    let file = if path.is_dir() { usual.iter().find(|file| file.exists()).unwrap_or(&usual[0]) } else { &path };
    let bytes = std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    let warnings =
        mayfly_devcontainer::read(&bytes, "repository").with_context(|| file.display().to_string())?.layer.warnings;
    let lines = |all: &Vec<String>| all.iter().map(|warning| print::plain(warning)).collect::<Vec<_>>().join("\n");
    out.show(&warnings, |all| if all.is_empty() { "All of it can be honoured".into() } else { lines(all) })
}
