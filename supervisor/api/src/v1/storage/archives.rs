//! Exports, imports and backups. The archive's code blocks, so each has a thread, bridged here to a body.

use std::io::{self, Write};
use std::sync::LazyLock;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use mayfly_interfaces::{Export, IncomingArchive};
use mayfly_tenancy::IdempotencyKey;
use mayfly_types::{Code, Error, Import, OrgId, Snapshot, Volume};
use mayfly_util::{KeyedGuard, KeyedMutex};
use serde_json::json;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, SemaphorePermit, mpsc};
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::http::auth::{Manage, Operate, Scope};
use crate::http::extract::{STALL, Upload, steady_pieces};
use crate::http::reply::{self, Created, Result, created};

const AT_ONCE: usize = 64;
const AT_ONCE_IN_ORG: usize = 4;
static HOST_SLOTS: Semaphore = Semaphore::const_new(AT_ONCE);
static ORG_SLOTS: LazyLock<KeyedMutex> = LazyLock::new(KeyedMutex::default);

/// Counts as one transfer until it is dropped.
struct TransferSlot {
    _in_org: KeyedGuard,
    _on_host: Option<SemaphorePermit<'static>>,
}

impl TransferSlot {
    /// `org` is `None` for a backup, which no organization's transfers can keep out.
    fn take(org: Option<&OrgId>) -> Result<Self> {
        let refusal = |count| Code::TooManyCalls.with(format!("{count} transfers of archives are under way"));
        let in_org = (0..AT_ONCE_IN_ORG).find_map(|slot| ORG_SLOTS.try_lock(&format!("{org:?} {slot}")));
        let in_org = in_org.ok_or_else(|| refusal(AT_ONCE_IN_ORG))?;
        let on_host = match org {
            Some(_) => Some(HOST_SLOTS.try_acquire().map_err(|_| refusal(AT_ONCE))?),
            None => None,
        };
        Ok(Self { _in_org: in_org, _on_host: on_host })
    }
}

/// Passes what a blocking thread writes on to a response's body.
struct Sink(mpsc::Sender<Bytes>, Handle);

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.1.block_on(self.0.send_timeout(Bytes::copy_from_slice(bytes), STALL));
        sent.map(|()| bytes.len()).map_err(|_| io::Error::other("the client has stopped reading"))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

async fn download(org: Option<&OrgId>, export: impl Future<Output = mayfly_types::Result<Export>>) -> Result<Response> {
    let slot = TransferSlot::take(org)?;
    let (sender, mut receiver) = mpsc::channel(4);
    let export = export.await?;
    let sink = Sink(sender, Handle::current());
    let writer = tokio::task::spawn_blocking(move || {
        let _slot = slot;
        export(Box::new(sink))
    });
    let outcome = async {
        let failure = writer.await.map_err(Error::internal).and_then(|written| written).err();
        failure.inspect(|error| tracing::error!("an archive was cut short: {error}")).map(Err)
    };
    let body = stream::poll_fn(move |context| receiver.poll_recv(context)).map(Ok);
    Ok(reply::streamed("application/octet-stream", body.chain(stream::once(outcome).filter_map(std::future::ready))))
}

impl<G> Scope<G> {
    async fn arrival(
        &self,
        org: Option<String>,
        idempotency_key: IdempotencyKey,
        body: Body,
    ) -> Result<IncomingArchive> {
        let slot = TransferSlot::take(Some(&self.caller.org.id))?;
        let org = self.tenancy.org_for(&self.caller, org).await?;
        self.host.archives.check_import_size(hyper::body::Body::size_hint(&body).lower())?;
        let pieces = steady_pieces(body).map(move |piece| {
            let _slot = &slot;
            piece.map_err(io::Error::other)
        });
        let source = Box::new(SyncIoBridge::new(StreamReader::new(Box::pin(pieces))));
        Ok(IncomingArchive { caller: self.caller.clone(), org, idempotency_key, source })
    }
}

/// Export a snapshot with all that it needs. The archive holds the guest's memory and variables in clear.
#[utoipa::path(get, path = "/v1/snapshots/{id}/export", params(("id" = String, Path)),
    responses((status = 200, description = "A .tar.zst", content_type = "application/octet-stream")))]
pub async fn export_snapshot(scope: Scope<Manage>) -> Result<Response> {
    download(Some(&scope.caller.org.id), scope.host.archives.export_snapshot(&scope.caller, scope.id.as_str())).await
}

/// Export a volume as it is at one instant.
#[utoipa::path(get, path = "/v1/volumes/{name}/export", params(("name" = String, Path)),
    responses((status = 200, description = "A .tar.zst", content_type = "application/octet-stream")))]
pub async fn export_volume(scope: Scope<Manage>) -> Result<Response> {
    download(Some(&scope.caller.org.id), scope.host.archives.export_volume(&scope.caller, &scope.name)).await
}

/// Import a snapshot. The VMM will trust its device state, so only an operator may.
#[utoipa::path(post, path = "/v1/imports/snapshot", params(Import), request_body(content_type = "application/octet-stream"),
    responses((status = 201, description = "It has a new id", body = Snapshot)))]
pub async fn import_snapshot(
    scope: Scope<Operate>,
    Upload(import, idempotency_key, body): Upload<Import>,
) -> Result<Created<Snapshot>> {
    if import.name.is_some() {
        return Err(Error::invalid("a snapshot takes no `name`").into());
    }
    let arrival = scope.arrival(import.org, idempotency_key, body).await?;
    created(scope.host.archives.import_snapshot(arrival).await?)
}

/// Import a volume.
#[utoipa::path(post, path = "/v1/imports/volume", params(Import), request_body(content_type = "application/octet-stream"),
    responses((status = 201, description = "The volume", body = Volume)))]
pub async fn import_volume(
    scope: Scope<Manage>,
    Upload(import, idempotency_key, body): Upload<Import>,
) -> Result<Created<Volume>> {
    let archive = scope.arrival(import.org, idempotency_key, body).await?;
    created(scope.host.archives.import_volume(archive, import.name).await?)
}

/// Back up the ledger and all that is kept. `mayflyd restore` takes the archive, with the master key.
#[utoipa::path(get, path = "/v1/backup",
    responses((status = 200, description = "A .tar.zst", content_type = "application/octet-stream")))]
pub async fn backup(scope: Scope<Operate>) -> Result<Response> {
    scope.tenancy.log(&scope.caller, "host.backed_up", "host", json!({})).await?;
    download(None, scope.host.archives.backup()).await
}

/// Read the master key, which opens a backup's secrets. Keep it apart from the backups.
#[utoipa::path(get, path = "/v1/backup/key",
    responses((status = 200, description = "In hexadecimal", content_type = "text/plain")))]
pub async fn master_key(scope: Scope<Operate>) -> Result<String> {
    scope.tenancy.log(&scope.caller, "host.master_key_read", "host", json!({})).await?;
    Ok(scope.host.archives.master_key() + "\n")
}
