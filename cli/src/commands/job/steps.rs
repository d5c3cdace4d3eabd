//! The steps of a job, from the create of its sandbox to the destroy.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use mayfly_types::{Code, CreateSandbox, Mib, Sandbox, Snapshot, TakeSnapshot, new_id};
use reqwest::Method;

use crate::client::{CallError, CallResult, Client};
use crate::commands::job::cache::Cache;
use crate::commands::job::files::Files;
use crate::commands::job::heartbeat;
use crate::commands::job::image::Image;
use crate::commands::job::outputs::Outputs;
use crate::commands::job::room::Queue;
use crate::commands::sandbox::remove::{self, DESTROYING};
use crate::commands::sandbox::sandboxes::CREATING;
use crate::commands::sandbox::session::{CANCEL_TIMEOUT, COMMAND_NOT_FOUND, Session};
use crate::ui::print;
use crate::ui::signals::{self, Cancelled, Signals};

pub struct Job {
    pub sandbox: CreateSandbox,
    pub session: Session,
    pub files: Files,
    pub image: Option<Image>,
    pub caches: Vec<Cache>,
    pub cache_size: Mib,
    pub snapshot_on_failure: bool,
    /// How long to wait for room.
    pub wait: Duration,
    pub outputs: Outputs,
}

/// Why a job has ended before it was done.
enum Stop {
    Cancelled(Cancelled),
    Failed(CallError),
}

impl From<Cancelled> for Stop {
    fn from(cancelled: Cancelled) -> Self {
        Self::Cancelled(cancelled)
    }
}

impl<E: Into<CallError>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

impl Stop {
    fn exit_code(self) -> CallResult<u8> {
        match self {
            Self::Cancelled(Cancelled { exit_code }) => Ok(exit_code),
            Self::Failed(error) => Err(error),
        }
    }
}

impl Job {
    /// Makes a job that is only its command.
    pub fn new(sandbox: CreateSandbox, session: Session) -> Self {
        Self {
            sandbox,
            session,
            files: Files::default(),
            image: None,
            caches: Vec::new(),
            cache_size: Mib(0),
            snapshot_on_failure: false,
            wait: Duration::ZERO,
            outputs: Outputs::default(),
        }
    }

    pub fn is_more_than_a_command(&self) -> bool {
        !self.files.is_empty() || !self.caches.is_empty() || self.snapshot_on_failure || self.outputs.is_wanted()
    }

    /// Gives the command's exit code, once the sandbox is confirmed destroyed.
    pub async fn run(mut self, client: &Client) -> CallResult<u8> {
        self.session.request.validate()?;
        self.sandbox.validate()?;
        let mut signals = Signals::catch()?;
        let sandbox = match self.obtain_sandbox(client, &mut signals).await {
            Ok(sandbox) => sandbox,
            Err(stop) => return stop.exit_code(),
        };

        let outcome = tokio::select! {
            outcome = self.work(client, &sandbox, &mut signals) => outcome.or_else(Stop::exit_code),
            never = heartbeat::keep_beating(client, &sandbox) => match never {},
        };
        // After an outage that was too long, there is no use in waiting as long again.
        let is_cut_off = outcome.as_ref().is_err_and(|error| error.is_outage());
        let destroyed = self.destroy(client, &sandbox, is_cut_off, &mut signals).await;
        if let (Err(error), Err(_)) = (&outcome, &destroyed) {
            print::error(&error);
        }
        destroyed.with_context(|| format!("sandbox {} is not confirmed destroyed", sandbox.id))?;
        outcome
    }

    /// Makes what the sandbox needs, and then the sandbox, each when there is room for it.
    async fn obtain_sandbox(&mut self, client: &Client, signals: &mut Signals) -> Result<Sandbox, Stop> {
        let mut queue = Queue::new(self.wait);
        signals.unless_cancelled(self.prepare(client, &mut queue)).await??;
        loop {
            match self.create(client, signals).await {
                Err(Stop::Failed(error)) => signals.unless_cancelled(queue.wait(error)).await??,
                outcome => return outcome,
            }
        }
    }

    async fn prepare(&mut self, client: &Client, queue: &mut Queue) -> CallResult<()> {
        let reconnect = self.session.reconnect;
        // Once the supervisor has answered anything, a restart during the create is waited through.
        queue.until_admitted(async || client.outside_api(Method::GET, &["readyz"]).send_unchecked().await).await?;
        if let Some(image) = &self.image {
            let template = queue.until_admitted(async || image.template(client, reconnect).await).await?;
            self.sandbox.template = Some(template);
        }
        for cache in &self.caches {
            queue.until_admitted(async || cache.ensure(client, self.cache_size, reconnect).await).await?;
        }
        Ok(())
    }

    /// Makes one attempt at the create. If a signal comes meanwhile, the sandbox is given all the same, to be destroyed.
    async fn create(&self, client: &Client, signals: &mut Signals) -> Result<Sandbox, Stop> {
        // The supervisor finishes a create that has a key even if this program dies, so only a heartbeat makes one safe.
        let key = self.sandbox.heartbeat_seconds.map(|_| new_id("create"));
        let call = || client.post(&["sandboxes"]).json(&self.sandbox).idempotency_key(key.clone());
        let creating = client.persist(self.session.reconnect, async || call().fetch().await);
        let cancelled = match signals.unless_cancelled(print::with_spinner(CREATING, creating)).await {
            Ok(created) => return Ok(created?),
            Err(cancelled) => cancelled,
        };
        if key.is_none() {
            // Leaving such a create makes the supervisor destroy its sandbox.
            return Err(cancelled.into());
        }
        // A repeat gets the first attempt's sandbox, and this one does not wait long for a supervisor that is away.
        let short = self.session.reconnect.min(CANCEL_TIMEOUT);
        let repeating = client.persist(short, async || call().fetch().await);
        match signals.unless_cancelled(print::with_spinner(CREATING, repeating)).await {
            Ok(Ok(sandbox)) => Ok(sandbox),
            Ok(Err(error)) if !error.is_outage() => Err(cancelled.into()),
            _ => Err(anyhow!("the sandbox may have been made; if so, it ends when its --heartbeat runs out").into()),
        }
    }

    async fn work(&self, client: &Client, sandbox: &Sandbox, signals: &mut Signals) -> Result<u8, Stop> {
        let id = sandbox.id.as_str();
        require_uncancelled(signals)?;
        self.outputs.add("MAYFLY_SANDBOX", id)?;
        let directory = signals.unless_cancelled(self.files.send(client, sandbox, &self.session)).await??;

        let outcome = self.session.run(client, id, signals).await;
        if !self.is_more_than_a_command() {
            return Ok(outcome?);
        }
        let exit_code = match outcome {
            Err(error) if error.code() == Some(Code::CommandNotFound) => {
                print::error(&error);
                COMMAND_NOT_FOUND
            }
            outcome => outcome?,
        };
        // A cancelled job has not succeeded, even if its command has taken the signal well.
        if exit_code != 0 && signals.cancelled_by().is_some() {
            return Ok(exit_code);
        }
        require_uncancelled(signals)?;

        self.outputs.add("MAYFLY_EXIT_CODE", exit_code)?;
        match signals.unless_cancelled(self.finish(client, id, &directory, exit_code)).await? {
            // The command's own failure says more than ours.
            Err(error) if exit_code != 0 => print::error(&error),
            finished => finished?,
        }
        Ok(exit_code)
    }

    /// Keeps what is wanted of the sandbox. Neither a failed snapshot nor an unsaved cache stops the rest.
    async fn finish(&self, client: &Client, id: &str, directory: &str, exit_code: u8) -> Result<()> {
        let reconnect = self.session.reconnect;
        if exit_code != 0
            && self.snapshot_on_failure
            && let Err(error) = self.snapshot(client, id, exit_code).await
        {
            print::error(&error.context("there is no snapshot of the failure"));
        }
        self.files.bring_back(client, id, directory, reconnect).await?;
        for cache in self.caches.iter().filter(|cache| exit_code == 0 && cache.is_saved) {
            if let Err(error) = cache.save(client, id, reconnect).await {
                print::error(&format!("warning: cannot save the cache {}: {error}", cache.name));
            }
        }
        Ok(())
    }

    async fn snapshot(&self, client: &Client, id: &str, exit_code: u8) -> Result<()> {
        let key = Some(new_id("snapshot"));
        let request = TakeSnapshot { owner: self.sandbox.owner.clone(), ..TakeSnapshot::default() };
        let call = || client.post(&["sandboxes", id, "snapshots"]).json(&request).idempotency_key(key.clone());
        let taking = client.persist(self.session.reconnect, async || call().fetch().await);
        let snapshot: Snapshot = print::with_spinner("Taking the snapshot", taking).await?;

        let place = self.files.copy_directory().map(|directory| format!(" --cwd {directory}")).unwrap_or_default();
        let advice = format!("To look around: mayfly shell --from-snapshot {}{place}", snapshot.id);
        print::error(&format!("the command failed with exit code {exit_code}. {advice}"));
        self.outputs.add("MAYFLY_SNAPSHOT", &snapshot.id)
    }

    async fn destroy(&self, client: &Client, sandbox: &Sandbox, is_cut_off: bool, signals: &mut Signals) -> Result<()> {
        let is_cancelled = signals.cancelled_by().is_some();
        // A cancelled job leaves nothing, not even a snapshot that was under way.
        let snapshots = if is_cancelled && self.snapshot_on_failure { "delete" } else { "keep" };
        let destroy = async || remove::destroy(client, sandbox.id.as_str(), snapshots).await;

        let short = self.session.reconnect.min(CANCEL_TIMEOUT);
        let limit = if is_cancelled || is_cut_off { short } else { self.session.reconnect };
        let destroying = print::with_spinner(DESTROYING, client.persist(limit, destroy));
        let destroyed = match signals.unless_cancelled(destroying).await {
            Ok(outcome) => outcome?,
            // A signal does not spare the sandbox, but it does end the wait for a supervisor that is away.
            Err(Cancelled { .. }) => client.persist(short, destroy).await?,
        };
        destroyed.survivors.map_or(Ok(()), |error| Err(error.into()))
    }
}

fn require_uncancelled(signals: &Signals) -> Result<(), Cancelled> {
    signals.cancelled_by().map_or(Ok(()), |number| Err(Cancelled { exit_code: signals::exit_code_after(number) }))
}
