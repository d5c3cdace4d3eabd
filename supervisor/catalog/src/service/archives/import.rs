//! Imports one snapshot or volume.
//!
//! An archive may be a stranger's, so all in it is checked. It must hold every chunk that it names, since a digest
//! grants no access.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::sync::Arc;

use mayfly_chunks::{Digest, Hold, Manifest};
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::platform::Platform;
use mayfly_types::{ByteCount, Code, Error, Keep, Mib, Org, Result, SandboxId, Snapshot, Volume, check_mounts, limits};
use mayfly_util::{detached, run_blocking};

use crate::archive::{self, Entries, Header, altered, damaged};
use crate::model::contents::{Contents, Environment};
use crate::model::item::{Allowance, Class, Item};
use crate::model::term::Rule;
use crate::service::catalog::Catalog;

const MAX_DEVICES_BYTES: u64 = 64 << 20;
/// The most that a manifest takes for each MiB of its file.
const MANIFEST_BYTES_PER_MIB: u64 = 100 * ((1 << 20) / mayfly_chunks::CHUNK_BYTES);

/// An archive on its way in.
pub struct Arrival {
    pub caller: Caller,
    pub org: Org,
    pub allowance: Allowance,
    pub idempotency_key: IdempotencyKey,
    pub source: Box<dyn Read + Send>,
}

enum ImportError {
    /// The archive could not be read, or was not accepted.
    Archive(Error),
    /// The host's store failed, which is no fault of the archive.
    Store(mayfly_chunks::Error),
}

impl From<Error> for ImportError {
    fn from(error: Error) -> Self {
        Self::Archive(error)
    }
}

impl From<mayfly_chunks::Error> for ImportError {
    fn from(error: mayfly_chunks::Error) -> Self {
        Self::Store(error)
    }
}

impl From<ImportError> for Error {
    fn from(error: ImportError) -> Self {
        match error {
            ImportError::Archive(error) => refusal(error),
            ImportError::Store(error) => error.into(),
        }
    }
}

/// What is wrong with an archive is the caller's to mend, so it is never an internal error.
fn refusal(error: Error) -> Error {
    match error.code {
        Code::Internal => Error::invalid(format!("the archive is refused: {:.600}", error.error)),
        code => code.with(format!("the archive is refused: {error}")),
    }
}

/// A snapshot whose files have been taken into the store.
struct Unpacked {
    source: SandboxId,
    contents: Contents,
    environment: Environment,
    added: ByteCount,
}

fn check(contents: &Contents, environment: &Environment) -> Result<()> {
    limits::filled("template", &contents.template, limits::NAME_BYTES)?;
    contents.shape.validate()?;
    contents.network.rules()?;
    limits::env("env", &environment.variables)?;
    for volume in &contents.volumes {
        let mayfly_types::Mount { name, path, read_only, size_mb, copy } = volume.mount.clone();
        limits::within("size_mb", size_mb.0, limits::VOLUME_MB)?;
        mayfly_types::AttachVolume { name, path: Some(path), read_only, copy: false }.mount()?;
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
    fn admit_import(&self, bytes: u64) -> Result<()> {
        let limit = self.config.max_import_mb;
        if bytes > limit.bytes().0 {
            return Err(Code::TooLarge.with(format!("it holds more than `max_import_mb`, {limit}")));
        }
        self.disk.require_any_room()
    }

    /// Refuses by its length alone an archive that could not be imported.
    pub fn admit_archive(&self, bytes: u64) -> Result<()> {
        // What cannot be compressed grows a little.
        self.admit_import(bytes - bytes / 64).map_err(refusal)
    }

    /// Imports a snapshot. `here` is this host's platform.
    pub async fn import_snapshot(self: &Arc<Self>, arrival: Arrival, here: Platform) -> Result<Snapshot> {
        self.admit_snapshot(&arrival.org.id, arrival.allowance.clone()).await?;
        let catalog = self.clone();
        let org = arrival.org.id.clone();
        detached(async move {
            let imported = catalog.take_in_snapshot(arrival, here).await;
            if imported.is_err()
                && let Err(error) = catalog.collect_garbage(&org).await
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
            let unpacked = archive::read(source, |header, entries| catalog.unpack(&writing.hold, header, entries))?;
            Ok::<_, ImportError>((unpacked, writing))
        };
        let (Unpacked { source, contents, environment, added }, _held) = run_blocking(unpack).await?;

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

    fn unpack(&self, hold: &Hold, header: Header, entries: &mut Entries<'_, '_>) -> Result<Unpacked, ImportError> {
        let Header::Snapshot { sandbox_id, contents, environment } = header else {
            return Err(damaged("it holds no snapshot").into());
        };
        limits::text("sandbox_id", sandbox_id.as_str(), limits::NAME_BYTES)?;
        check(&contents, &environment)?;

        let mut intake = hold.intake();
        let mut wanted = HashSet::new();
        let mut total = 0;
        for file in contents.files() {
            let manifest = self.take_manifest(file, entries)?;
            if intake.manifest(&manifest) != file {
                return Err(altered(format!("manifest {file} is not what its name says")).into());
            }
            if !fits(&contents, file, manifest.size) {
                return Err(damaged(format!("file {file} has the wrong size")).into());
            }
            total += manifest.data_bytes();
            self.admit_import(total)?;
            wanted.extend(manifest.chunks());
        }
        while let Some(bytes) = entries.take_chunk()? {
            if !wanted.remove(&Digest::of(&bytes)) {
                return Err(altered("it has a chunk that no manifest names").into());
            }
            self.disk.require_room(ByteCount(bytes.len() as u64))?;
            intake.chunk(&bytes)?;
        }
        if let Some(chunk) = wanted.iter().next() {
            return Err(altered(format!("it lacks chunk {chunk}")).into());
        }
        Ok(Unpacked { source: sandbox_id, contents: *contents, environment, added: intake.finish()? })
    }

    fn take_manifest(&self, file: Digest, entries: &mut Entries<'_, '_>) -> Result<Manifest> {
        // A manifest's length gives the least that its file can hold, so too large a file is refused unread.
        let least_bytes = entries.peek_size()?.saturating_sub(1024).saturating_mul(1 << 20) / MANIFEST_BYTES_PER_MIB;
        self.admit_import(least_bytes)?;
        let limit = 1024 + (self.config.max_import_mb.0 + 1) * MANIFEST_BYTES_PER_MIB;
        let bytes = entries.take(&format!("manifests/{file}"), limit)?;
        Manifest::decode(&bytes).map_err(damaged)
    }

    /// Imports a volume. Without a `name`, it gets the name that it had.
    pub async fn import_volume(self: &Arc<Self>, arrival: Arrival, name: Option<String>) -> Result<Volume> {
        let Arrival { caller, org, allowance, idempotency_key, source } = arrival;
        let act = Act::by(&caller, self.now());
        let catalog = self.clone();
        let now = self.now();
        // The reader reports the header, and waits for the file to be recorded and made.
        let (header_sender, header) = tokio::sync::oneshot::channel();
        let (file_sender, file) = std::sync::mpsc::channel::<File>();
        let reader = tokio::task::spawn_blocking(move || {
            archive::read(source, |header, entries| {
                let Header::Volume { name, size_mb } = header else { return Err(damaged("it holds no volume")) };
                mayfly_util::answer_if_awaited(header_sender, (name, size_mb));
                let file = file.recv().map_err(Error::internal)?;
                entries.file("volume", &file, size_mb.bytes().0, |bytes| catalog.admit_import(bytes))
            })
        });
        let finished = async { reader.await.map_err(Error::internal)?.map_err(refusal) };
        let Ok((own_name, size)) = header.await else {
            return finished.await.and(Err(Error::internal("the archive was not read")));
        };
        let item = Item::volume(&caller, &org, name.unwrap_or(own_name), size, Keep::default(), now)?;
        let fill = move |file| async move {
            file_sender.send(file).map_err(|_| Error::internal("the archive is no longer being read"))?;
            finished.await
        };
        self.make_volume(act, item, None, allowance, idempotency_key, fill).await
    }
}
