//! Export and import of one snapshot or volume. An archive is a stranger's: all in it is checked, and it must hold
//! every chunk that it names, since a digest grants no access.

use std::collections::HashSet;
use std::fs::File;
use std::io::{Read, Write};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use mayfly_chunks::{Digest, Hold, Manifest};
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::platform::Platform;
use mayfly_types::{ByteCount, Code, Error, Keep, Mib, Org, Result, Snapshot, Volume, check_mounts, limits};

use crate::archive::{self, Entries, Header, Writer};
use crate::catalogue::{Allowance, Class, Item};
use crate::{Catalog, Contents, Environment, Rule, Writers, explain};
use mayfly_util::{blocking, detached};

const MAX_DEVICES_BYTES: u64 = 64 << 20;
/// Of a manifest's bytes for each MiB of its file.
const MANIFEST_BYTES_PER_MIB: u64 = 100 * ((1 << 20) / mayfly_chunks::CHUNK_BYTES);

/// Writes an archive. It blocks.
pub type Export = Box<dyn FnOnce(Box<dyn Write + Send>) -> Result<()> + Send>;

pub(crate) fn export(write: impl FnOnce(Box<dyn Write + Send>) -> anyhow::Result<()> + Send + 'static) -> Export {
    Box::new(move |target| write(target).map_err(explain))
}

/// An archive on its way in.
pub struct Arrival {
    pub caller: Caller,
    pub org: Org,
    pub allowance: Allowance,
    pub idempotency_key: IdempotencyKey,
    pub source: Box<dyn Read + Send>,
}

/// What is wrong with an archive is the caller's to mend.
fn refusal(error: anyhow::Error) -> Error {
    let is_ours = error.chain().any(|cause| cause.is::<mayfly_chunks::Error>() || cause.is::<mayfly_ledger::Error>());
    match explain(error) {
        error if is_ours => error,
        error if error.code == Code::Internal => {
            Error::invalid(format!("the archive is refused: {error:.600}", error = error.error))
        }
        error => error.code.with(format!("the archive is refused: {error}")),
    }
}

fn check(contents: &Contents, environment: &Environment) -> Result<()> {
    limits::filled("template", &contents.template, limits::NAME_BYTES)?;
    contents.shape.validate()?;
    contents.network.rules()?;
    limits::env("env", &environment.variables)?;
    for volume in &contents.volumes {
        let mayfly_types::Mount { name, path, read_only, size_mb, copy } = volume.mount.clone();
        limits::within("size_mb", size_mb.0, limits::VOLUME_MB)?;
        mayfly_types::AttachVolume { name, path: Some(path), read_only }.mount()?;
        if !copy || volume.copy.is_none() {
            return Err(Error::invalid("it names a volume of which it holds no copy"));
        }
    }
    check_mounts(&contents.mounts())
}

/// Whether a file can have this size, in each role that it has.
fn fits(contents: &Contents, file: Digest, size: u64) -> bool {
    let exact = [(contents.memory, contents.shape.memory_mb), (contents.disk, contents.shape.disk_mb)];
    exact.iter().all(|(role, wanted)| *role != file || wanted.bytes().0 == size)
        && contents.volumes.iter().all(|volume| volume.copy != Some(file) || size <= volume.mount.size_mb.bytes().0)
        && size <= if file == contents.devices { MAX_DEVICES_BYTES } else { Mib(*limits::DISK_MB.end()).bytes().0 }
}

impl Catalog {
    fn admit_import(&self, bytes: u64) -> anyhow::Result<()> {
        let limit = self.config.max_import_mb;
        ensure!(bytes <= limit.bytes().0, Code::TooLarge.with(format!("it holds more than `max_import_mb`, {limit}")));
        Ok(self.require_disk()?)
    }

    /// Refuses by its length alone an archive that could not be imported.
    pub fn admit_archive(&self, bytes: u64) -> Result<()> {
        // What cannot be compressed grows a little.
        self.admit_import(bytes - bytes / 64).map_err(refusal)
    }

    pub async fn export_snapshot(self: &Arc<Self>, caller: &Caller, id: &str) -> Result<Export> {
        let (item, hold) = self.open_saved(&caller.org.id, Class::Snapshot, id).await?;
        let contents = Box::new(item.saved()?.clone());
        let environment = self.environment(&item).await?;
        let files = contents.files();
        let sandbox_id = item.source.clone().unwrap_or(String::new().into());
        self.log_export(caller, item).await?;
        Ok(export(move |target| {
            let mut archive = Writer::new(target, &Header::Snapshot { sandbox_id, contents, environment })?;
            for file in &files {
                archive.add(&format!("manifests/{file}"), &hold.manifest(*file)?.encode())?;
            }
            for chunk in hold.chunks_of(&files)? {
                archive.add(&format!("chunks/{chunk}"), &hold.chunk(chunk)?)?;
            }
            archive.finish().map(drop)
        }))
    }

    pub async fn export_volume(&self, caller: &Caller, name: &str, writers: &dyn Writers) -> Result<Export> {
        let mut item = self.find(&caller.org.id, Class::Volume, name).await?;
        let copy = self.store.scratch().map_err(explain)?;
        self.require_disk()?;
        self.copy_volume(&item.id, &copy, writers).await.map_err(explain)?;
        item.space.cover(&copy.metadata().map_err(explain)?);
        let header = Header::Volume { name: item.name.clone(), size_mb: item.space.size_mb };
        self.log_export(caller, item).await?;
        Ok(export(move |target| {
            let mut archive = Writer::new(target, &header)?;
            archive.add_file("volume", &copy)?;
            archive.finish().map(drop)
        }))
    }

    async fn log_export(&self, caller: &Caller, item: Item) -> Result<()> {
        let act = Act::by(caller, self.now());
        Ok(self
            .ledger
            .write_even_if_full("event", move |db| item.log(db, &act, "exported", serde_json::json!({})))
            .await?)
    }

    /// `here` is this host.
    pub async fn import_snapshot(self: &Arc<Self>, arrival: Arrival, here: Platform) -> Result<Snapshot> {
        self.admit_snapshot(&arrival.org.id, arrival.allowance).await?;
        let catalog = self.clone();
        let org = arrival.org.id.clone();
        detached(async move {
            let imported = catalog.take_in_snapshot(arrival, here).await;
            if imported.is_err()
                && let Err(error) = catalog.collect(&org).await
            {
                tracing::warn!("cannot clear away a refused archive yet: {error:#}");
            }
            imported
        })
        .await
    }

    async fn take_in_snapshot(self: &Arc<Self>, arrival: Arrival, here: Platform) -> Result<Snapshot> {
        let Arrival { caller, org, allowance, idempotency_key, source } = arrival;
        let catalog = self.clone();
        let writing = self.writing(&org.id);
        let unpack = move || {
            let read = archive::read(source, |header, entries| {
                let Header::Snapshot { sandbox_id, contents, environment } = header else {
                    bail!("it holds no snapshot")
                };
                limits::text("sandbox_id", sandbox_id.as_str(), limits::NAME_BYTES)?;
                check(&contents, &environment)?;
                Ok((catalog.take_in_files(&writing.hold, &contents, entries)?, sandbox_id, *contents, environment))
            });
            read.map(|read| (read, writing))
        };
        let ((added, source, contents, environment), _held) = blocking(unpack).await.map_err(refusal)?;

        let catalog = self.clone();
        let act = Act::by(&caller, self.now());
        let mut item = Item::new(Class::Snapshot, &org.id, &caller.key.id, caller.name(), act.at).with(contents, added);
        item.source = Some(source);
        item.term.rule = Rule::after(org.retention.snapshot_seconds);
        let insert = move |db: &_| {
            catalog.insert_snapshot(db, &act, allowance, &mut item, &environment)?;
            idempotency_key.remember(db, item.describe_snapshot(&here)?)
        };
        Ok(self.ledger.write("snapshot", insert).await?)
    }

    fn take_in_files(
        &self,
        hold: &Hold,
        contents: &Contents,
        entries: &mut Entries<'_, '_>,
    ) -> anyhow::Result<ByteCount> {
        let mut intake = hold.intake();
        let mut wanted = HashSet::new();
        let mut total = 0;
        for file in contents.files() {
            // One too long for the limit would list more than that.
            self.admit_import(
                entries.peek_size()?.saturating_sub(1024).saturating_mul(1 << 20) / MANIFEST_BYTES_PER_MIB,
            )?;
            let limit = 1024 + (self.config.max_import_mb.0 + 1) * MANIFEST_BYTES_PER_MIB;
            let manifest =
                Manifest::decode(&entries.take(&format!("manifests/{file}"), limit)?).map_err(anyhow::Error::msg)?;
            ensure!(
                intake.manifest(&manifest) == file,
                "it has been altered: manifest {file} is not what its name says"
            );
            ensure!(fits(contents, file, manifest.size), "file {file} has the wrong size");
            total += manifest.extents().map(|(_, length, _)| length as u64).sum::<u64>();
            self.admit_import(total)?;
            wanted.extend(manifest.chunks());
        }
        entries.chunks(|bytes| {
            ensure!(wanted.remove(&Digest::of(bytes)), "it has been altered: it has a chunk that no manifest names");
            self.require_disk()?;
            Ok(intake.chunk(bytes).map(drop)?)
        })?;
        if let Some(chunk) = wanted.iter().next() {
            bail!("it has been altered: it lacks chunk {chunk}");
        }
        Ok(intake.finish()?)
    }

    /// Without a `name`, the volume has the one that it had.
    pub async fn import_volume(self: &Arc<Self>, arrival: Arrival, name: Option<String>) -> Result<Volume> {
        let Arrival { caller, org, allowance, idempotency_key, source } = arrival;
        let act = Act::by(&caller, self.now());
        let catalog = self.clone();
        let now = self.now();
        // The reader tells of the header, and waits for the file to be recorded and made.
        let (tell, told) = tokio::sync::oneshot::channel();
        let (give, given) = std::sync::mpsc::channel::<File>();
        let reader = tokio::task::spawn_blocking(move || {
            archive::read(source, |header, entries| {
                let Header::Volume { name, size_mb } = header else { bail!("it holds no volume") };
                mayfly_util::answer_if_awaited(tell, (name, size_mb));
                entries.file("volume", &given.recv()?, size_mb.bytes().0, |bytes| catalog.admit_import(bytes))
            })
        });
        let finished = async { reader.await.map_err(Error::internal)?.map_err(refusal) };
        let Ok((own_name, size)) = told.await else {
            return finished.await.and(Err(Error::internal("the archive was not read")));
        };
        let item = Item::volume(&caller, &org, name.unwrap_or(own_name), size, Keep::default(), now)?;
        let fill = move |file| async move {
            give.send(file).context("the archive is no longer being read")?;
            Ok(finished.await?)
        };
        self.make_volume(act, item, allowance, idempotency_key, fill).await
    }
}
