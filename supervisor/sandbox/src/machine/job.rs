//! Machines that the supervisor runs for itself: bakes, spares, the recovery of a volume, and the proofs that
//! KVM and sandboxes work.
//!
//! A job's resources are recorded and released as a sandbox's are, but it leaves no receipt.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use mayfly_ledger::resource::{self, Left};
use mayfly_protocol::Request;
use mayfly_types::{Error, OrgId, Result};
use tokio_util::sync::CancellationToken;

use crate::host::context::Host;
use crate::machine::cancel::unless_cancelled;
use crate::machine::plan::{Plan, PlanError};
use crate::machine::recipe::{Backing, ExtraDrive, Recipe};
use crate::machine::running::Machine;
use crate::model::trace::Trace;

const CONSOLE_TIMEOUT: Duration = Duration::from_secs(2);

/// A guest that lives for one piece of work.
pub struct Job {
    /// The start of its holder's name, which the audit shows.
    purpose: &'static str,
    recipe: Recipe,
    /// How long the guest may take over its first answer.
    timeout: Duration,
}

/// A machine of the host's own that is on record. [`release`] must follow.
pub struct RecordedJob {
    /// The name under which the ledger has its resources.
    pub holder: String,
    pub plan: Plan,
}

/// Why a job could not be put on record.
#[derive(Debug)]
pub enum RecordError {
    Plan(PlanError),
    Ledger(mayfly_ledger::Error),
}

impl From<RecordError> for Error {
    fn from(error: RecordError) -> Self {
        match error {
            RecordError::Plan(cause) => cause.into(),
            RecordError::Ledger(cause) => cause.into(),
        }
    }
}

impl Job {
    pub fn new(purpose: &'static str, recipe: Recipe, timeout: Duration) -> Self {
        Self { purpose, recipe, timeout }
    }

    /// Gives the guest a volume to write to.
    pub fn with_volume(mut self, file: File) -> Self {
        self.recipe.drives.push(ExtraDrive { backing: Backing::Attached(file), read_only: false });
        self
    }

    /// Starts the guest, hands it to `work` once it answers, and releases it whatever happens.
    pub async fn run<T, F>(
        self,
        host: &Arc<Host>,
        cancel: &CancellationToken,
        work: impl FnOnce(Machine) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let recorded = record(host, self.purpose).await?;
        self.run_recorded(host, recorded, cancel, work).await
    }

    /// Does what [`Self::run`] does, for a job that is on record already.
    pub(super) async fn run_recorded<T, F>(
        self,
        host: &Arc<Host>,
        recorded: RecordedJob,
        cancel: &CancellationToken,
        work: impl FnOnce(Machine) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let outcome = match self.start(host, &recorded.plan, cancel).await {
            Ok(machine) => work(machine).await,
            Err(error) => Err(error.into()),
        };
        release(host, &recorded.holder).await;
        outcome
    }

    async fn start(self, host: &Arc<Host>, plan: &Plan, cancel: &CancellationToken) -> anyhow::Result<Machine> {
        let machine = plan.make(host, self.recipe, cancel, &mut Trace::default()).await?;
        machine.processors.resume().await?;
        if let Err(error) = unless_cancelled(cancel, machine.ask(&Request::Ping, self.timeout)).await {
            return Err(with_console(error, &machine).await);
        }
        Ok(machine)
    }
}

/// Plans a machine of the host's own, and puts it on record.
pub async fn record(host: &Host, purpose: &str) -> Result<RecordedJob, RecordError> {
    let plan = Plan::new(host).await.map_err(RecordError::Plan)?;
    let holder = format!("{purpose}-{}", plan.id);
    host.jobs.insert(&holder);

    let name = holder.clone();
    let planned = plan.resources();
    let written = host.ledger.write("job", move |db| resource::record(db, &OrgId::system(), &name, &planned)).await;
    if let Err(error) = written {
        plan.abandon(host).await;
        host.jobs.remove(&holder);
        return Err(RecordError::Ledger(error));
    }
    Ok(RecordedJob { holder, plan })
}

/// Releases a job that is among the host's active ones, and deletes its rows once they are all closed.
///
/// What fails stays in the ledger, where the audit shows it and the reconciler retries it.
pub async fn release(host: &Host, holder: &str) {
    let name = holder.to_owned();
    match host.kinds.release_all(&host.ledger, holder, || host.now(), move |db, _| resource::forget(db, &name)).await {
        Ok(Left::Nothing) => {}
        Ok(_) => tracing::error!(holder, "some of its resources could not be released"),
        Err(error) => tracing::error!(holder, "cannot record its release: {error}"),
    }
    host.jobs.remove(holder);
}

/// Adds a line from the console to the error of a guest that did not answer.
async fn with_console(error: anyhow::Error, machine: &Machine) -> anyhow::Error {
    let console = tokio::time::timeout(CONSOLE_TIMEOUT, machine.vm.read_console()).await;
    let Ok(Ok(console)) = console else { return error };
    match most_telling_line(&String::from_utf8_lossy(&console)) {
        Some(line) => anyhow!("{error:#} (its console said: {:.300})", line.trim()),
        None => error,
    }
}

fn most_telling_line(console: &str) -> Option<&str> {
    let fault = console.lines().find(|line| line.starts_with("Error") || line.contains("Kernel panic"));
    fault.or_else(|| console.lines().last())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_tells_more_than_the_last_line() {
        assert_eq!(most_telling_line("booting\n[0.1] Kernel panic\nrebooting\n"), Some("[0.1] Kernel panic"));
        assert_eq!(most_telling_line("booting\nmounting\n"), Some("mounting"));
        assert_eq!(most_telling_line(""), None);
    }
}
