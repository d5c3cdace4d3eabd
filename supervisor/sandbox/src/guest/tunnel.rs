//! Streams of bytes to servers in a guest. They go over the control channel, so they need no network and no policy.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::BytesMut;
use mayfly_protocol::frame::{Frame, MAX_DATA, Sender, Stream};
use mayfly_protocol::{Reply, Request};
use mayfly_types::{Code, Error, OrgId, Result, SandboxId, Status, Visibility, check_port, limits};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, ReadBuf, ReadHalf};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::guest::access::{Access, unexpected};
use crate::service::front::{Sandboxes, no_such_sandbox};

/// For the last bytes to reach the server, once both sides have ended.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);

/// The sandbox is active until this is dropped, or both sides have ended. A break is an error, never an end.
pub struct Tunnel {
    stream: DuplexStream,
    whole: CancellationToken,
    is_shut: bool,
    pump: Option<AbortOnDropHandle<()>>,
}

impl Tunnel {
    /// `pump` is given the other end, and a token to fire once the guest's side has ended cleanly.
    pub(crate) fn new<F>(pump: impl FnOnce(DuplexStream, CancellationToken) -> F) -> Self
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let (stream, other) = tokio::io::duplex(MAX_DATA);
        let whole = CancellationToken::new();
        let pump = pump(other, whole.clone());
        let pump =
            tokio::spawn(async { pump.await.unwrap_or_else(|error| tracing::debug!("a tunnel broke: {error}")) });
        Self { stream, whole, is_shut: false, pump: Some(AbortOnDropHandle::new(pump)) }
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        let draining = self.pump.take().filter(|_| self.is_shut && self.whole.is_cancelled());
        if let (Some(pump), Ok(runtime)) = (draining, tokio::runtime::Handle::try_current()) {
            runtime.spawn(tokio::time::timeout(DRAIN_TIMEOUT, pump));
        }
    }
}

impl AsyncRead for Tunnel {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        let is_broken = room > 0 && buffer.remaining() == room && !self.whole.is_cancelled();
        Poll::Ready(if is_broken { Err(io::ErrorKind::ConnectionReset.into()) } else { Ok(()) })
    }
}

impl AsyncWrite for Tunnel {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.is_shut = true;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

/// Sends all that comes from the client, then its end.
pub(crate) async fn send_all(
    mut client: ReadHalf<DuplexStream>,
    sender: &mut Sender,
) -> Result<(), mayfly_protocol::Error> {
    loop {
        let mut bytes = BytesMut::with_capacity(MAX_DATA / 2);
        match client.read_buf(&mut bytes).await {
            Ok(1..) => sender.bytes(Stream::Data, bytes.freeze()).await?,
            Ok(0) | Err(_) => return sender.end().await,
        }
    }
}

impl Access {
    /// The TCP ports that something is listening on.
    pub async fn ports(&self) -> Result<Vec<u16>> {
        match self.call(&Request::Ports).await?.0 {
            Reply::Ports(ports) => Ok(ports),
            _ => Err(unexpected()),
        }
    }

    pub async fn connect(self, port: u16) -> Result<Tunnel> {
        check_port(port)?;
        // Visitors to a public preview must leave its owner room for commands.
        let too_many =
            |_| Code::TooManyCalls.with(format!("the sandbox has {} connections open", limits::TUNNELS_PER_SANDBOX));
        let room = self.entry().tunnel_room.clone().try_acquire_owned().map_err(too_many)?;
        let (_, mut sender, mut call) = self.call(&Request::Connect { port }).await?;
        Ok(Tunnel::new(|client, whole| async move {
            let (from_client, mut to_client) = tokio::io::split(client);
            let _room = room;
            let outward = async {
                while let Frame::Bytes(_, bytes) = self.wait(call.next()).await? {
                    to_client.write_all(&bytes).await.map_err(Error::internal)?;
                }
                whole.cancel();
                to_client.shutdown().await.map_err(Error::internal)
            };
            tokio::try_join!(self.wait(send_all(from_client, &mut sender)), outward)?;
            // The guest closes the call once it has passed everything on.
            self.wait(call.next()).await.map(drop).or(Ok(()))
        }))
    }
}

impl Sandboxes {
    /// Whose a sandbox is, and who may open its previews. One that has ended has none.
    pub fn visibility(&self, id: &SandboxId) -> Result<(OrgId, Visibility)> {
        let entry = self.entry(id.as_str()).filter(|entry| {
            !matches!(entry.status(), Status::Creating | Status::Draining) && entry.view().purpose.is_none()
        });
        entry.map(|entry| (entry.org.clone(), entry.view().previews)).ok_or_else(|| no_such_sandbox(id.as_str()))
    }

    /// For a visitor to a preview, who has been let in.
    pub async fn visit(&self, id: &SandboxId, port: u16) -> Result<Tunnel> {
        let entry = self.entry(id.as_str()).ok_or_else(|| no_such_sandbox(id.as_str()))?;
        self.enter(&entry).await?.connect(port).await
    }
}
