//! The bake of an organization's template: it is booted, its start commands run, and it is saved once it is ready.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use mayfly_catalog::{Blueprint, WarmUp, explain};
use mayfly_chunks::Hold;
use mayfly_tenancy::Caller;
use mayfly_types::{Code, Error, Exec, Result, Shape, Step};
use mayfly_util::blocking;
use mayfly_util::lock;
use tokio::time::sleep;

use crate::lifecycle::saver::Captured;
use crate::service::front::Sandboxes;
use crate::internal::sandbox::{InternalSandbox, InternalSandboxSpec, Log, as_root};

const POLL: Duration = Duration::from_millis(250);
/// For a server that a step has left in the background.
const PORT_TIMEOUT: Duration = Duration::from_secs(20);
const TAIL_LINES: usize = 20;

/// The end of a command's output, for the error if it fails.
#[derive(Default)]
pub struct Tail(Mutex<VecDeque<String>>);

impl Tail {
    pub fn push(&self, line: &str) {
        let mut lines = lock(&self.0);
        lines.push_back(line.into());
        if lines.len() > TAIL_LINES {
            lines.pop_front();
        }
    }

    pub fn clear(&self) {
        lock(&self.0).clear();
    }

    pub fn after(&self, what: impl std::fmt::Display) -> Error {
        Error::invalid(lock(&self.0).iter().fold(what.to_string(), |text, line| format!("{text}\n{line}")))
    }
}

impl InternalSandbox {
    /// Runs a step's commands at once, to their ends. `exec` has what they have in common.
    pub async fn perform(&self, step: &Step, exec: &Exec, log: Log<'_>) -> Result<()> {
        log(&format!("Running {}", step.name));
        let run = async |argv: &Vec<String>| {
            let exec = Exec { argv: Some(argv.clone()), user: step.user.clone(), ..exec.clone() };
            let tail = Tail::default();
            let tell = |line: &str| {
                tail.push(line);
                log(line);
            };
            match self.run(exec, &tell).await.map_err(|error| error.code.with(format!("{}: {error}", step.name)))? {
                exit if exit.exit_code == 0 => Ok(()),
                exit => Err(tail.after(format!("{} exited with {}", step.name, exit.exit_code))),
            }
        };
        try_join_all(step.commands.iter().map(run)).await.map(drop)
    }

    /// Never ends if there is nothing to go by.
    async fn until_ready(&self, WarmUp { ready, ports, .. }: &WarmUp, tail: &Tail) -> Result<()> {
        loop {
            let is_ready = match ready {
                Some(script) => {
                    let said = Tail::default();
                    let exec = Exec { cmd: Some(script.clone()), ..Exec::default() };
                    let exit = self.run(exec, &|line| said.push(line)).await?;
                    *lock(&tail.0) = std::mem::take(&mut lock(&said.0));
                    exit.exit_code == 0
                }
                None => self.access().ports().await?.iter().any(|port| ports.contains(port)),
            };
            if is_ready {
                return Ok(());
            }
            sleep(POLL).await;
        }
    }

    /// A step that is still running goes on, in the bake and in its clones. One that fails before then fails the bake.
    async fn warm_up(&self, plan: &WarmUp, log: Log<'_>) -> Result<()> {
        let tail = Tail::default();
        let exec = Exec::default();
        let mut running = FuturesUnordered::new();
        for step in &plan.steps {
            let ended = tokio_util::sync::CancellationToken::new();
            let exec = &exec;
            let end = ended.clone();
            running.push(async move { self.perform(step, exec, log).await.map(|()| end.cancel()) });
            let timeout = sleep(Duration::from_secs(plan.step_seconds));
            let mut timeout = Box::pin(timeout);
            let mut ready = Box::pin(self.until_ready(plan, &tail));
            while !ended.is_cancelled() {
                tokio::select! {
                    biased;
                    Some(outcome) = running.next() => outcome?,
                    outcome = &mut ready => outcome.map(|()| ended.cancel())?,
                    () = &mut timeout => break,
                }
            }
        }
        let timeout = match plan.ready {
            Some(_) => Duration::from_secs(plan.ready_seconds),
            None if plan.steps.is_empty() || plan.ports.is_empty() => return Ok(()),
            None => PORT_TIMEOUT,
        };
        let mut ready = Box::pin(tokio::time::timeout(timeout, self.until_ready(plan, &tail)));
        loop {
            tokio::select! {
                Some(outcome) = running.next() => outcome?,
                outcome = &mut ready => return match (outcome, &plan.ready) {
                    (Ok(outcome), _) => outcome,
                    (Err(_), Some(_)) => Err(tail.after(format!("`ready` has not succeeded after {timeout:?}"))),
                    (Err(_), None) => Ok(()),
                },
            }
        }
    }
}

impl Sandboxes {
    /// The blueprint's files must be held. Its caller closes the workshops of `purpose`.
    pub async fn bake(
        self: &Arc<Self>,
        caller: &Caller,
        purpose: &str,
        Blueprint { name, root, disk, settings, .. }: &Blueprint,
        hold: &Arc<Hold>,
        shape: Shape,
        log: Log<'_>,
    ) -> Result<Captured> {
        let disk = *disk;
        let own = hold.clone();
        let commission = InternalSandboxSpec {
            purpose: purpose.into(),
            template: name.clone(),
            root: self.root(hold, *root).await?,
            disk: blocking(move || disk.map(|disk| own.image(disk)).transpose()).await.map_err(explain)?,
            shape,
            network: settings.warm_up.network.clone(),
            env: settings.env.clone(),
            run_as: settings.run_as.clone(),
            volume: None,
            drives: Vec::new(),
        };
        let workshop = self.workshop(caller, commission).await?;
        // This leaves the shell in memory, and finds a user or a directory that the image lacks.
        let trial = Exec { cmd: Some("true".into()), timeout_seconds: Some(60), ..Exec::default() };
        for command in [as_root(["sh", "-c", crate::images::bakes::WARM_UP]), trial] {
            match workshop.run(command, &|_| {}).await {
                Err(error) if error.code != Code::CommandNotFound => return Err(error),
                _ => {}
            }
        }
        workshop.warm_up(&settings.warm_up, log).await?;
        workshop.save().await
    }

    /// What a bake depends on, other than its template and its shape.
    pub fn bake_basis(&self) -> mayfly_chunks::Digest {
        self.bakes.basis()
    }
}
