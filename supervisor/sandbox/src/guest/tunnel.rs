//! Streams of bytes to servers in a guest. They go over the control channel, so they need no network and no policy.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::BytesMut;
use mayfly_protocol::frame::{Frame, MAX_DATA, Sender, Stream};
use mayfly_protocol::{Reply, Request};
use mayfly_types::{Code, Error, Result, check_port, limits};
use mayfly_util::Turn;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, ReadBuf, ReadHalf};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::guest::access::{Access, OpenCall, unexpected};
use crate::instance::handle::SandboxHandle;

/// How long the last bytes may take to reach the server, once both sides have ended.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);
const TURN_TIMEOUT: Duration = Duration::from_secs(25);

/// A connection to a server in a guest.
///
/// The sandbox is active until this is dropped, or both sides have ended. A break is an error, never an end.
pub struct Tunnel {
    stream: DuplexStream,
    /// This fires once the guest's side has ended cleanly.
    guest_ended: CancellationToken,
    client_ended: bool,
    pump: Option<AbortOnDropHandle<()>>,
}

impl Tunnel {
    /// Spawns `pump`, which is given the other end, and a token to fire once the guest's side has ended cleanly.
    pub(super) fn new<F>(pump: impl FnOnce(DuplexStream, CancellationToken) -> F) -> Self
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let (stream, other) = tokio::io::duplex(MAX_DATA);
        let guest_ended = CancellationToken::new();
        let pumping = pump(other, guest_ended.clone());
        let task = tokio::spawn(async {
            if let Err(error) = pumping.await {
                tracing::debug!("a tunnel broke: {error}");
            }
        });
        Self { stream, guest_ended, client_ended: false, pump: Some(AbortOnDropHandle::new(task)) }
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        let Some(pump) = self.pump.take() else { return };
        let both_ended = self.client_ended && self.guest_ended.is_cancelled();
        if both_ended && let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(tokio::time::timeout(DRAIN_TIMEOUT, pump));
        }
    }
}

impl AsyncRead for Tunnel {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        let is_broken = room > 0 && buffer.remaining() == room && !self.guest_ended.is_cancelled();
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
        self.client_ended = true;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

/// Sends all that comes from the client, then its end.
pub(super) async fn send_all(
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

/// Waits until one more tunnel may be opened. They are bounded, so that the visitors to a public preview leave its owner
/// room for commands.
pub async fn await_turn(handle: &SandboxHandle, port: u16) -> Result<Turn> {
    check_port(port)?;
    let open = format!("the sandbox has {} connections open", limits::TUNNELS_PER_SANDBOX);
    let waited = tokio::select! {
    biased;
    waited = tokio::time::timeout(TURN_TIMEOUT, handle.tunnels.enter()) => waited,
    error = handle.ended() => return Err(error),
    };
    match waited {
        Ok(Some(turn)) => Ok(turn),
        Ok(None) => {
            Err(Code::TooManyCalls.with(format!("{open}, and {} waiting", limits::WAITING_TUNNELS_PER_SANDBOX)))
        }
        Err(_) => Err(Code::TooManyCalls.with(format!("{open}, and this one's turn has not come in {TURN_TIMEOUT:?}"))),
    }
}

impl Access {
    /// Lists the TCP ports that something in the guest is listening on.
    pub async fn ports(&self) -> Result<Vec<u16>> {
        match self.ask(&Request::Ports).await? {
            Reply::Ports(ports) => Ok(ports),
            _ => Err(unexpected()),
        }
    }

    /// Connects to a TCP port in the guest, as part of a call that has begun.
    pub(crate) async fn connect(self, port: u16) -> Result<Tunnel> {
        let turn = await_turn(self.handle(), port).await?;
        self.connect_in_turn(port, turn).await
    }

    pub(crate) async fn connect_in_turn(self, port: u16, turn: Turn) -> Result<Tunnel> {
        let (_, call) = self.call(&Request::Connect { port }).await?;
        Ok(Tunnel::new(|client, guest_ended| async move {
            let _turn = turn;
            self.outlasting_pauses().pump(call, client, guest_ended).await
        }))
    }

    /// Passes bytes both ways until both sides have ended.
    async fn pump(&self, mut call: OpenCall, client: DuplexStream, guest_ended: CancellationToken) -> Result<()> {
        let (from_client, mut to_client) = tokio::io::split(client);
        let inward = self.wait(send_all(from_client, &mut call.sender));
        let outward = async {
            while let Frame::Bytes(_, bytes) = self.wait(call.receiver.next()).await? {
                to_client.write_all(&bytes).await.map_err(Error::internal)?;
            }
            guest_ended.cancel();
            to_client.shutdown().await.map_err(Error::internal)
        };
        tokio::try_join!(inward, outward)?;

        // The guest closes the call once it has passed everything on.
        if let Err(closed) = self.wait(call.receiver.next()).await {
            tracing::trace!("a tunnel is over: {closed}");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives a tunnel whose guest sends a greeting, and then either ends cleanly or breaks off.
    fn greeting(ends_cleanly: bool) -> Tunnel {
        Tunnel::new(|mut client, guest_ended| async move {
            client.write_all(b"hello").await?;
            if ends_cleanly {
                guest_ended.cancel();
            }
            Ok(())
        })
    }

    #[tokio::test]
    async fn a_break_is_never_taken_for_an_end() {
        let mut text = String::new();
        greeting(true).read_to_string(&mut text).await.unwrap();
        assert_eq!(text, "hello");

        let error = greeting(false).read_to_string(&mut text).await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
    }
}
