//! Starting agent runs, and reading what came of them.

use std::io::{IsTerminal, Write};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};
use mayfly_types::{CallbackAttempt, Code, CreateRun, Run, RunFile, RunFilter, RunStatus, UploadFile, wire_name};
use reqwest::Method;
use sha2::{Digest, Sha256};

use crate::client::{self, Client};
use crate::commands::agent::task::Task;
use crate::commands::agent::watch::watch;
use crate::ui::print::{self, Printer};
use crate::ui::terminal;

#[derive(Args)]
pub struct Start {
    #[command(flatten)]
    task: Task,
    /// Start this workflow
    #[arg(short, long)]
    workflow: Option<String>,
    /// With the same key and flags, this gives the first run and starts no other
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<String>,
    /// Print its id, and do not wait for it
    #[arg(short, long)]
    detach: bool,
    #[command(flatten)]
    reading: Reading,
}

#[derive(Args)]
pub struct Reading {
    /// Save the files that it made in this directory
    #[arg(short, long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Show no events
    #[arg(short, long)]
    quiet: bool,
}

#[derive(Subcommand)]
pub enum Agent {
    /// Run an agent, show what it does and spends, and print its output
    Run(Box<Start>),
    /// Do the same for a run that has been started
    Watch {
        run: String,
        #[command(flatten)]
        reading: Reading,
    },
    /// List runs, newest first
    Ls {
        #[arg(long)]
        status: Option<RunStatus>,
        #[arg(long)]
        workflow: Option<String>,
        /// How many
        #[arg(short = 'n', long, default_value = "50")]
        limit: u64,
    },
    /// Cancel a run
    Cancel { run: String },
    /// List the tries at a run's callback
    Deliveries { run: String },
    /// List the files that were uploaded for runs or made by them
    Files,
    /// Print one of those
    Cat { file: String },
    /// Delete some of those
    RmFile {
        #[arg(required = true)]
        files: Vec<String>,
    },
}

pub fn describe(all: &[Run]) -> String {
    let row = |run: &Run| {
        let status = run.error_code.map_or(wire_name(&run.status), |code| wire_name(&code));
        let workflow = run.workflow.clone().unwrap_or("-".into());
        [run.id.clone(), status, run.model.clone(), workflow, run.cost_micros.to_string(), print::time(run.created_at)]
    };
    print::table(["ID", "STATUS", "MODEL", "WORKFLOW", "COST", "STARTED"], all.iter().map(row))
}

/// A model chose its name, so it replaces nothing, and stays in `directory`.
async fn save(client: &Client, file: &RunFile, directory: &Path) -> Result<()> {
    ensure!(
        Path::new(&file.name).components().all(|part| matches!(part, Component::Normal(_))),
        "{:?} is not a plain name",
        file.name
    );
    let path = directory.join(&file.name);
    let failed = || format!("cannot create {}; `mayfly agent cat {}` prints it", path.display(), file.id);
    path.parent().map(std::fs::create_dir_all).transpose().with_context(failed)?;
    let mut target = std::fs::File::create_new(&path).with_context(failed)?;
    target.write_all(&client.get(&["files", &file.id]).send().await?.bytes().await?).with_context(failed)
}

/// Uploads a file. With an idempotency key it has the same id each time, so that the run's request is the same too.
async fn upload(client: &Client, name: String, content: Vec<u8>, key: Option<&str>) -> Result<String> {
    let key = key.map(|key| {
        hex::encode(Sha256::new().chain_update(format!("{key:?}{name:?}")).chain_update(&content).finalize())
    });
    let call = client.post(&["files"]).query(&UploadFile { name, expires_at: None }).idempotency_key(key);
    Ok(call.body(content.into()).fetch::<RunFile>().await?.id)
}

async fn get(client: &Client, id: &str, wait: u64) -> Result<Run> {
    Ok(client.get(&["runs", id]).query(&[("wait", wait)]).fetch().await?)
}

impl Reading {
    /// `run` has its content already if it had ended when it was read.
    async fn finish(self, client: &Client, out: Printer, mut run: Run) -> Result<()> {
        // Output that can be read only once must not wait on anything that could fail.
        if !self.quiet && (run.ended_at.is_none() || !run.zero_data_retention) {
            watch(client, &run).await?;
        }
        while run.ended_at.is_none() {
            run = get(client, &run.id, 60).await?;
        }
        if out.json || run.content.output.is_some() {
            out.show(&run, |run| match &run.content.output {
                Some(serde_json::Value::String(text)) if !std::io::stdout().is_terminal() => {
                    text.strip_suffix('\n').unwrap_or(text).into()
                }
                Some(serde_json::Value::String(text)) => {
                    text.lines().map(|line| print::plain(&line.replace('\t', "    "))).collect::<Vec<_>>().join("\n")
                }
                json => format!("{:#}", json.clone().unwrap_or_default()),
            })?;
        }
        let mut unsaved = 0;
        for file in &run.content.files {
            match &self.out {
                Some(directory) => {
                    if let Err(error) = save(client, file, directory).await {
                        print::error(&error);
                        unsaved += 1;
                    }
                }
                None => eprintln!(
                    "It made {} ({}): mayfly agent cat {}",
                    print::plain(&file.name),
                    file.size_bytes,
                    file.id
                ),
            }
        }
        ensure!(unsaved == 0, "{unsaved} of its files were not saved");
        match (run.content.error, run.content.output) {
            (Some(error), _) => bail!("{}: {error}", run.id),
            (None, None) if run.zero_data_retention => {
                bail!("{}: its output has been read already, or has expired", run.id)
            }
            (None, _) => Ok(()),
        }
    }
}

impl Start {
    async fn run(self, client: &Client, out: Printer) -> Result<()> {
        let (mut request, large) = self.task.request()?;
        ensure!(
            large.is_empty() || !self.detach || request.zero_data_retention.is_none(),
            "files of over 2 MiB in all are stored until this command deletes them, so --zero-retention cannot --detach"
        );
        let mut uploaded = Vec::new();
        for (name, content) in large {
            uploaded.push(upload(client, name, content, self.idempotency_key.as_deref()).await?);
        }
        request.files.extend(uploaded.iter().cloned().map(Into::into));
        let call = client.post(&["runs"]).json(&CreateRun { workflow: self.workflow, ..request });
        let outcome = match call.idempotency_key(self.idempotency_key).fetch::<Run>().await {
            Ok(run) if self.detach => return out.show(&run, |run| run.id.clone()),
            Ok(run) => {
                let id = run.id.clone();
                let finished = self.reading.finish(client, out, run);
                tokio::select! {
                    outcome = finished => outcome,
                    Ok(()) = tokio::signal::ctrl_c() => {
                        terminal::exit_on_interrupt();
                        let run: Run = print::with_spinner("Cancelling the run", client.post(&["runs", &id, "cancel"]).fetch()).await?;
                        Err(anyhow::anyhow!("{id} has ended: {}, at a cost of {}", wire_name(&run.status), run.cost_micros))
                    }
                }
            }
            Err(error) => Err(error.into()),
        };
        let deleted =
            client::each(&uploaded, "Deleting its uploads", |id| client.call(Method::DELETE, &["files", id])).await;
        outcome?;
        match deleted {
            // An earlier try with the same key has deleted them.
            Err(error) if error.code() == Some(Code::NotFound) => Ok(()),
            deleted => Ok(deleted?),
        }
    }
}

impl Agent {
    pub async fn run(self, client: &Client, out: Printer) -> Result<()> {
        match self {
            Self::Run(start) => start.run(client, out).await,
            Self::Watch { run, reading } => reading.finish(client, out, get(client, &run, 0).await?).await,
            Self::Ls { status, workflow, limit } => {
                let call =
                    client.get(&["runs"]).query(&RunFilter { status, workflow, limit: Some(limit), after: None });
                out.show(&call.fetch::<Vec<_>>().await?, |all| describe(all))
            }
            Self::Cancel { run } => out.show(&client.post(&["runs", &run, "cancel"]).fetch().await?, |one| {
                describe(std::slice::from_ref(one))
            }),
            Self::Deliveries { run } => {
                out.show(&client.get(&["runs", &run, "deliveries"]).fetch::<Vec<_>>().await?, |all| {
                    let row = |CallbackAttempt { at, status, error, next_at, .. }: &CallbackAttempt| {
                        let answer = status.map(|status| status.to_string()).or(error.clone()).unwrap_or_default();
                        [print::time(*at), answer, next_at.map_or("-".into(), print::time)]
                    };
                    print::table(["AT", "ANSWER", "NEXT"], all.iter().map(row))
                })
            }
            Self::Files => out.show(&client.get(&["files"]).fetch::<Vec<RunFile>>().await?, |all| {
                let row = |one: &RunFile| {
                    let run = one.run.clone().unwrap_or("-".into());
                    let expiry = one.expires_at.map_or("never".into(), print::time);
                    [one.id.clone(), one.name.clone(), one.size_bytes.to_string(), run, one.owner.clone(), expiry]
                };
                print::table(["ID", "NAME", "SIZE", "RUN", "OWNER", "EXPIRES"], all.iter().map(row))
            }),
            Self::Cat { file } => {
                Ok(std::io::stdout().write_all(&client.get(&["files", &file]).send().await?.bytes().await?)?)
            }
            Self::RmFile { files } => {
                Ok(client::each(&files, "Deleting", |id| client.call(Method::DELETE, &["files", id])).await?)
            }
        }
    }
}
