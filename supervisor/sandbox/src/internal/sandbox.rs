//! Sandboxes that the supervisor works in for an organization: the machines of builds, of bakes and of agent runs.
//!
//! They are admitted, metered and disposed of as any other, but no caller can enter one.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{TryStreamExt, stream};
use jiff::Timestamp;
use mayfly_catalog::{Environment, Writing, explain};
use mayfly_chunks::{Digest, Image};
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{
    AttachVolume, ByteCount, Code, CreateSandbox, Error, Exec, Exit, Micros, NetworkPolicy, Reason, Result, RunAs,
    Sandbox, SandboxId, Shape, Visibility, WriteFile, limits,
};
use mayfly_util::blocking;

use crate::guest::access::Access;
use crate::lifecycle::saver::Captured;
use crate::lifecycle::create::{Heritage, Order, Start};
use crate::instance::handle::{Asked, Entry};
use crate::guest::exec::OutputEvent;
use crate::model::state_machine::Wish;
use crate::machine::plan::Files;
use crate::model::index::Label;
use crate::service::front::{Sandboxes, no_such_sandbox};
use crate::images::templates::Root;
use crate::machine::meter;
use crate::host::paths;
use crate::db::sandboxes as records;
use crate::model::accumulator as tally;

/// A longer line is told in parts.
const MAX_LINE_BYTES: usize = 8192;
const MAX_ANSWER_BYTES: usize = 4 << 20;

/// Takes each line of a command's output.
pub type Log<'a> = &'a (dyn Fn(&str) + Send + Sync);

pub struct InternalSandboxSpec {
    /// The id of the build or bake.
    pub purpose: String,
    /// The name of the template that it is for.
    pub template: String,
    pub root: Root,
    pub disk: Option<Image>,
    pub shape: Shape,
    pub network: NetworkPolicy,
    pub env: BTreeMap<String, String>,
    pub run_as: RunAs,
    pub volume: Option<AttachVolume>,
    /// Files for the guest's drives, each with whether it is read-only.
    pub drives: Vec<(Arc<File>, bool)>,
}

pub struct InternalSandbox {
    service: Arc<Sandboxes>,
    entry: Arc<Entry>,
    /// Keeps it from being idle.
    access: Access,
    drives: usize,
}

/// A command for root that does not depend on the template's directory.
pub fn as_root<T: AsRef<str>>(argv: impl IntoIterator<Item = T>) -> Exec {
    let argv = argv.into_iter().map(|argument| argument.as_ref().to_owned()).collect();
    Exec { argv: Some(argv), user: Some("0".into()), cwd: Some("/".into()), ..Exec::default() }
}

/// An id begins with its kind.
pub(crate) fn ending_of(purpose: &str) -> Reason {
    if purpose.starts_with("run") { Reason::RunEnded } else { Reason::BuildEnded }
}

impl Sandboxes {
    /// It boots cold. Whoever opens one calls `close_workshops` afterwards, whatever has happened.
    pub async fn workshop(
        self: &Arc<Self>,
        caller: &Caller,
        commission: InternalSandboxSpec,
    ) -> Result<InternalSandbox> {
        let InternalSandboxSpec { purpose, template, root, disk, shape, network, env, run_as, volume, drives } =
            commission;
        let request = CreateSandbox {
            metadata: [("mayfly.purpose".into(), purpose.clone())].into(),
            volumes: volume.into_iter().collect(),
            previews: Some(Visibility::Private),
            ..CreateSandbox::default()
        };
        limits::at_most("the build", request.volumes.len() + drives.len(), limits::VOLUMES_PER_SANDBOX, "drives")?;
        let count = drives.len();
        let environment = Environment { variables: env, ..Environment::default() };
        let heritage = Heritage { template, shape, network, environment, run_as, ..Heritage::default() };
        let (sandbox, environment) = self.draft(caller, request, heritage)?;
        let sandbox = Sandbox { purpose: Some(purpose), ..sandbox };
        let base = &self.built_in.base;
        let mut files = Files { disk, drives, ..base.files() };
        let mut digests = base.digests;
        files.boot[0] = root.image;
        digests[0] = root.digest;
        let ticket = self.admit(&caller.org, &sandbox, true).await?;
        let start = Start::Boot(files.into(), digests);
        let idempotency_key = IdempotencyKey::default();
        let began = Instant::now();
        let workshop = self
            .open_workshop(
                Order { caller: caller.clone(), sandbox, environment, start, idempotency_key, ticket, began },
                count,
            )
            .await?;
        // An image may have no shell.
        match workshop.answer("set up the guest", as_root(&self.host.site.setup)).await {
            Err(error) if error.code != Code::CommandNotFound => Err(error),
            _ => Ok(workshop),
        }
    }

    /// The same for a run. It is restored from a template, as any sandbox.
    pub async fn workshop_for_run(
        self: &Arc<Self>,
        caller: &Caller,
        run: &str,
        request: CreateSandbox,
        in_memory: bool,
    ) -> Result<InternalSandbox> {
        request.validate()?;
        let idempotency_key = IdempotencyKey::default();
        let began = Instant::now();
        let (sandbox, environment, start, ticket) = self.admit_fresh(caller, request, in_memory).await?;
        let sandbox = Sandbox { purpose: Some(run.into()), previews: Visibility::Private, ..sandbox };
        self.open_workshop(
            Order { caller: caller.clone(), sandbox, environment, start, idempotency_key, ticket, began },
            0,
        )
        .await
    }

    async fn open_workshop(self: &Arc<Self>, order: Order, drives: usize) -> Result<InternalSandbox> {
        let id = self.carry_out(order).await?.id;
        let entry = self.entry(id.as_str()).ok_or_else(|| no_such_sandbox(id.as_str()))?;
        Ok(InternalSandbox { access: self.enter(&entry).await?, service: self.clone(), entry, drives })
    }

    /// What a sandbox is on record as having cost, and when it was confirmed gone.
    pub async fn account_of(&self, id: SandboxId) -> Result<(Micros, Option<Timestamp>)> {
        let row = self.host.ledger.read(move |db| records::find(db, id.as_str())).await?;
        Ok(row.map(|row| (row.tally.metrics.usage.cost_micros, row.confirmed_at)).unwrap_or_default())
    }

    /// For the supervisor itself.
    pub(crate) async fn enter(&self, entry: &Entry) -> Result<Access> {
        let activity = entry.ask_unless_ended(Asked::Call).await?;
        Ok(Access::new(activity, self.host.ledger.clone(), Act::by_supervisor(entry.org.clone(), self.host.now())))
    }

    /// One that is left draining is listed, and retried, as any other.
    pub async fn close_workshops(&self, purpose: &str) {
        let open = self.labelled(Label::Purpose(purpose.into()));
        join_all(open.iter().map(|entry| entry.end(ending_of(purpose), None))).await;
    }
}

/// Tells the whole lines of `pending`, and the rest too if it `is_last` or too long.
fn tell_lines(pending: &mut Vec<u8>, is_last: bool, log: Log<'_>) {
    let mut rest = &pending[..];
    loop {
        let (line, length) = match rest.iter().take(MAX_LINE_BYTES).position(|byte| *byte == b'\n') {
            Some(end) => (&rest[..end], end + 1),
            None if rest.len() >= MAX_LINE_BYTES => (&rest[..MAX_LINE_BYTES], MAX_LINE_BYTES),
            None if is_last && !rest.is_empty() => (rest, rest.len()),
            None => break,
        };
        log(&String::from_utf8_lossy(line));
        rest = &rest[length..];
    }
    pending.drain(..pending.len() - rest.len());
}

impl InternalSandbox {
    pub fn id(&self) -> &SandboxId {
        &self.entry.id
    }

    pub fn sandbox(&self) -> Sandbox {
        self.entry.view()
    }

    /// Gives the cause.
    pub async fn ended(&self) -> Error {
        self.entry.ended().await
    }

    /// The most that it can have cost once `ahead` has passed.
    pub async fn cost_within(&self, ahead: Duration) -> Result<Micros> {
        let prices = &self.service.host.config;
        let id = self.entry.id.clone();
        let shape = self.entry.view().shape;
        let worst = tally::worst_cost(shape, ahead, prices);
        if worst == Micros(0) {
            return Ok(worst);
        }
        let row = self.service.host.ledger.read(move |db| records::find(db, id.as_str())).await?;
        let mut tally = row.map(|row| row.tally).unwrap_or_default();
        if let Some((record, machine)) = self.entry.running() {
            tally.advance(&meter::read_host(&record, &machine, self.service.host.now(), &mut Vec::new()).await, prices);
        }
        Ok(Micros(tally.metrics.usage.cost_micros.0.saturating_add(worst.0)))
    }

    /// Gives about the first `limit` bytes of both streams together.
    pub async fn capture(&self, exec: Exec, stdin: Option<Bytes>, limit: usize) -> Result<(Exit, String)> {
        self.service.enter(&self.entry).await?.run(exec, stdin).await?.gather(limit).await
    }

    /// How many its commission had.
    pub fn drives(&self) -> usize {
        self.drives
    }

    /// The guest's name for one of its commission's drives.
    pub fn drive(&self, index: usize) -> String {
        format!("/dev/vd{}", char::from(b'c' + (self.entry.view().volumes.len() + index) as u8))
    }

    /// If this is dropped, the command runs on.
    pub async fn run(&self, exec: Exec, log: Log<'_>) -> Result<Exit> {
        let mut output = self.service.enter(&self.entry).await?.run(exec, None).await?;
        let mut streams: [Vec<u8>; 2] = Default::default();
        loop {
            let (pending, bytes) = match output.next().await? {
                OutputEvent::Stdout(bytes) => (&mut streams[0], bytes),
                OutputEvent::Stderr(bytes) => (&mut streams[1], bytes),
                OutputEvent::Gap => continue,
                OutputEvent::Exit(exit) => {
                    streams.iter_mut().for_each(|pending| tell_lines(pending, true, log));
                    return Ok(exit);
                }
            };
            pending.extend(bytes);
            tell_lines(pending, false, log);
        }
    }

    /// Runs a command that must succeed, and gives its standard output. `what` completes "cannot …".
    pub async fn answer(&self, what: &str, exec: Exec) -> Result<String> {
        let mut output = self.service.enter(&self.entry).await?.run(exec, None).await?;
        let mut answer = Vec::new();
        let mut complaint = Vec::new();
        loop {
            match output.next().await? {
                OutputEvent::Stdout(bytes) => answer.extend(bytes),
                OutputEvent::Stderr(bytes) => complaint.extend(bytes),
                OutputEvent::Gap => {}
                OutputEvent::Exit(Exit { exit_code: 0, .. }) => return Ok(String::from_utf8_lossy(&answer).into()),
                OutputEvent::Exit(_) => {
                    return Err(Error::invalid(format!(
                        "cannot {what}: {}",
                        String::from_utf8_lossy(&complaint).trim()
                    )));
                }
            }
            complaint.drain(..complaint.len().saturating_sub(2000));
            limits::at_most(what, answer.len(), MAX_ANSWER_BYTES, "bytes of output")?;
        }
    }

    /// Only root can read it.
    pub async fn write(&self, path: &str, contents: impl Into<Bytes>) -> Result<()> {
        self.write_with_mode(path, "600", contents).await
    }

    pub async fn write_with_mode(&self, path: &str, mode: &str, contents: impl Into<Bytes>) -> Result<()> {
        let target = WriteFile { path: path.into(), mode: Some(mode.into()), user: None };
        self.access.write_file(target, stream::iter([Ok(contents.into())])).await.map(drop)
    }

    /// `None` if there is no such file.
    pub async fn read(&self, path: &str, limit: usize) -> Result<Option<Vec<u8>>> {
        let pieces = match self.service.enter(&self.entry).await?.read_file(path.into()).await {
            Err(error) if error.code == Code::NotFound => return Ok(None),
            pieces => pieces?,
        };
        let gather = async |mut all: Vec<u8>, piece: Bytes| {
            all.extend(piece);
            limits::at_most(path, all.len(), limit, "bytes or more").map(|()| all)
        };
        pieces.try_fold(Vec::new(), gather).await.map(Some)
    }

    pub(crate) fn access(&self) -> &Access {
        &self.access
    }

    /// Stores its disk, and gives what that added too. Its memory is not kept.
    pub async fn save_disk(self, writing: &Writing) -> Result<(Digest, ByteCount)> {
        let machine = self.entry.machine().ok_or_else(|| self.entry.refusal())?;
        let hold = writing.hold.clone();
        let save = async {
            machine.ask(&mayfly_protocol::Request::Freeze, crate::images::bakes::TIMEOUT).await?;
            machine.vm.pause().await?;
            let disk = File::open(machine.directory.join(paths::DISK))?;
            blocking(move || {
                let mut intake = hold.intake();
                let digest = intake.file(&disk)?;
                intake.finish().map(|added| (digest, added))
            })
            .await
        };
        save.await.context("cannot save the disk").map_err(explain)
    }

    /// Saves all of it, with its files marked as the template's.
    pub(crate) async fn save(self) -> Result<Captured> {
        let machine = self.entry.machine().ok_or_else(|| self.entry.refusal())?;
        machine.ask(&mayfly_protocol::Request::Sync, crate::images::bakes::TIMEOUT).await.map_err(explain)?;
        let service = self.service.clone();
        let entry = self.entry.clone();
        let capture = move |cancel| async move { service.capture(&entry, false, &cancel).await.map_err(explain) };
        let captured = self.entry.perform(Wish::Capture, capture).await?;
        // Otherwise its programs would run in a clone before that has randomness of its own.
        let unflushed = || Code::GuestUnresponsive.with("the guest did not hold still to be saved");
        captured.contents.synced.then_some(captured).ok_or_else(unflushed)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn lines_do_not_depend_on_how_output_is_cut(text in "[aé\n]{0,40}", size in 1..9usize) {
            let told = Mutex::new(Vec::new());
            let mut pending = Vec::new();
            let log = |line: &str| told.lock().unwrap().push(line.to_owned());
            for piece in text.as_bytes().chunks(size) {
                pending.extend(piece);
                tell_lines(&mut pending, false, &log);
            }
            tell_lines(&mut pending, true, &log);
            prop_assert_eq!(told.into_inner().unwrap(), text.lines().collect::<Vec<_>>());
        }
    }
}
