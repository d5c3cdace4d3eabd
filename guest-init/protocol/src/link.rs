//! Sessions on a byte stream that has no connections.
//!
//! After a restore or a supervisor restart, either side of virtio-serial may hold half a message. So the host
//! sends packets of bounded size, each ending in a non-zero byte. To start a session it sends enough zeros to
//! complete (and so spoil) any half packet, then a hello with a nonce. The guest drops its old session and echoes
//! the nonce, and the host discards whatever came before the echo. From guest to host there are no packets.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// The version guest-init announces. Old snapshots hold old guest-inits, so messages only ever gain fields.
pub const VERSION: u8 = 1;

pub type Nonce = [u8; 16];

const DATA: u8 = 1;
const HELLO: u8 = 2;
const TRAILER: u8 = 0xa5;
const HEADER: usize = 3;
const MAX_PAYLOAD: usize = 16 * 1024;
/// More than an honest guest can have in flight from an older session.
const MAX_STALE_BYTES: usize = 4 << 20;

fn put_packet(out: &mut BytesMut, tag: u8, payload: &[u8]) {
    out.put_u8(tag);
    out.put_u16_le(payload.len() as u16);
    out.put_slice(payload);
    out.put_u8(TRAILER);
}

/// What the guest sends first in the session that `nonce` began.
pub fn greeting(nonce: Nonce) -> Bytes {
    [&nonce[..], &[VERSION]].concat().into()
}

#[derive(Debug, PartialEq)]
pub enum Packet {
    Hello(Nonce),
    Data(Bytes),
}

/// Takes the next whole packet from what the guest has read, skipping padding and spoilt packets.
pub fn next_packet(input: &mut BytesMut) -> Option<Packet> {
    loop {
        let padding = input.iter().position(|tag| matches!(*tag, DATA | HELLO)).unwrap_or(input.len());
        input.advance(padding);
        let header = input.get(..HEADER)?;
        let tag = header[0];
        let length = usize::from(u16::from_le_bytes([header[1], header[2]])).min(MAX_PAYLOAD);
        let whole = *input.get(HEADER + length)? == TRAILER;
        let payload = input.split_to(HEADER + length + 1).freeze().slice(HEADER..HEADER + length);
        match (tag, Nonce::try_from(&payload[..])) {
            (DATA, _) if whole => return Some(Packet::Data(payload)),
            (HELLO, Ok(nonce)) if whole => return Some(Packet::Hello(nonce)),
            _ => {}
        }
    }
}

/// The host's end of one session. It does not wait for the echo before it writes, which saves a round trip.
pub struct HostLink<S> {
    stream: S,
    outgoing: BytesMut,
    incoming: BytesMut,
    /// The nonce, until it has been echoed.
    awaited: Option<Nonce>,
    discarded: usize,
}

impl<S: AsyncRead + AsyncWrite + Unpin> HostLink<S> {
    /// Begins a session. `nonce` must be random.
    pub fn new(stream: S, nonce: Nonce) -> Self {
        let mut outgoing = BytesMut::zeroed(HEADER + MAX_PAYLOAD);
        put_packet(&mut outgoing, HELLO, &nonce);
        Self { stream, outgoing, incoming: BytesMut::new(), awaited: Some(nonce), discarded: 0 }
    }

    fn poll_greeting(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while let Some(nonce) = self.awaited {
            if let Some(at) = self.incoming.windows(nonce.len() + 1).position(|bytes| bytes.starts_with(&nonce)) {
                let version = self.incoming[at + nonce.len()];
                if !(1..=VERSION).contains(&version) {
                    return Poll::Ready(Err(io::Error::other(format!("guest-init speaks unknown version {version}"))));
                }
                self.incoming.advance(at + nonce.len() + 1);
                self.awaited = None;
                break;
            }
            let stale = self.incoming.len().saturating_sub(nonce.len());
            self.incoming.advance(stale);
            self.discarded += stale;
            if self.discarded > MAX_STALE_BYTES {
                return Poll::Ready(Err(io::Error::other("the guest sends rubbish instead of a greeting")));
            }
            let mut space = [0; 4096];
            let mut read = ReadBuf::new(&mut space);
            ready!(Pin::new(&mut self.stream).poll_read(cx, &mut read))?;
            if read.filled().is_empty() {
                return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
            }
            self.incoming.put_slice(read.filled());
        }
        Poll::Ready(Ok(()))
    }

    fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.outgoing.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, &self.outgoing))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.outgoing.advance(written),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for HostLink<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_greeting(cx))?;
        if self.incoming.is_empty() {
            return Pin::new(&mut self.stream).poll_read(cx, buf);
        }
        let length = self.incoming.len().min(buf.remaining());
        buf.put_slice(&self.incoming.split_to(length));
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for HostLink<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        if self.outgoing.len() >= 2 * MAX_PAYLOAD {
            ready!(self.poll_drain(cx))?;
        }
        let length = buf.len().min(MAX_PAYLOAD);
        put_packet(&mut self.outgoing, DATA, &buf[..length]);
        Poll::Ready(Ok(length))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_drain(cx))?;
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    const NONCE: Nonce = *b"0123456789abcdef";

    fn block_on<T>(future: impl Future<Output = T>) -> T {
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
    }

    fn session(nonce: Nonce, data: &[u8]) -> Vec<u8> {
        block_on(async {
            let mut link = HostLink::new(io::Cursor::new(Vec::new()), nonce);
            link.write_all(data).await.unwrap();
            link.flush().await.unwrap();
            link.stream.into_inner()
        })
    }

    proptest! {
        #[test]
        fn a_session_cut_anywhere_delivers_only_a_prefix_and_the_next_is_whole(
            old in vec(any::<u8>(), 0..40_000),
            cut: prop::sample::Index,
            new in vec(any::<u8>(), 0..20_000),
            read_size in 500..9000usize,
        ) {
            let mut wire = session([7; 16], &old);
            wire.truncate(cut.index(wire.len()));
            wire.extend(session(NONCE, &new));
            let mut input = BytesMut::new();
            let mut sessions = Vec::<(Nonce, Vec<u8>)>::new();
            for piece in wire.chunks(read_size) {
                input.put_slice(piece);
                while let Some(packet) = next_packet(&mut input) {
                    match packet {
                        Packet::Hello(nonce) => sessions.push((nonce, Vec::new())),
                        Packet::Data(data) => sessions.last_mut().unwrap().1.extend(data),
                    }
                }
            }
            prop_assert_eq!(sessions.pop(), Some((NONCE, new)));
            prop_assert!(sessions.iter().all(|(_, data)| old.starts_with(data)));
        }

        #[test]
        fn the_host_skips_what_precedes_the_greeting(stale in vec(any::<u8>(), 0..10_000), fresh: Vec<u8>) {
            let wire = [&stale[..], &greeting(NONCE), &fresh].concat();
            let mut seen = Vec::new();
            block_on(HostLink::new(io::Cursor::new(wire), NONCE).read_to_end(&mut seen)).unwrap();
            prop_assert_eq!(seen, fresh);
        }
    }

    #[test]
    fn endless_rubbish_and_unknown_versions_are_refused() {
        for (wire, cause) in [(vec![9; 2 * MAX_STALE_BYTES], "rubbish"), ([&NONCE[..], &[200]].concat(), "version 200")]
        {
            let error = block_on(HostLink::new(io::Cursor::new(wire), NONCE).read_u8()).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
