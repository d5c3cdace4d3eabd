//! Messages and raw bytes within one HTTP/2 stream.
//!
//! A frame is a kind, a 32-bit length and the payload, padded to [`MIN_FRAME`]. The padding makes flow control
//! count what a queued frame really costs, so a command that prints single bytes to a stalled reader is bounded too.

use std::future::poll_fn;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::Error;

/// The most bytes that one call may have in flight, each way.
pub const STREAM_WINDOW: u32 = 256 * 1024;
/// The most calls that may be open at once. Their windows together fit in the connection's.
pub const MAX_CALLS: u32 = 1024;

/// The kinds of frame.
const MESSAGE: u8 = 0;
const DATA: u8 = 1;
const STDERR: u8 = 2;
const END: u8 = 3;

const HEADER: usize = 5;
const MIN_FRAME: usize = 256;
/// The most that one frame from the guest carries.
pub const MAX_DATA: usize = 64 * 1024;
/// The largest request. It holds a command with its environment.
pub const MAX_REQUEST: usize = 8 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    /// Standard output; also standard input and file contents.
    Data,
    Stderr,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Frame<M> {
    Message(M),
    Bytes(Stream, Bytes),
    /// Ends a sequence of frames, so that one cut short is never taken for whole.
    End,
}

impl<M: Serialize> Frame<M> {
    pub fn encode(&self) -> Result<Bytes, Error> {
        let json;
        let (kind, payload): (u8, &[u8]) = match self {
            Self::Message(message) => {
                json = serde_json::to_vec(message).map_err(|error| Error::Malformed(error.to_string()))?;
                (MESSAGE, &json)
            }
            Self::Bytes(Stream::Data, bytes) => (DATA, bytes),
            Self::Bytes(Stream::Stderr, bytes) => (STDERR, bytes),
            Self::End => (END, &[]),
        };
        let size = MIN_FRAME.max(HEADER + payload.len());
        let mut out = BytesMut::with_capacity(size);
        out.put_u8(kind);
        out.put_u32_le(payload.len() as u32);
        out.put_slice(payload);
        out.resize(size, 0);
        Ok(out.freeze())
    }
}

impl<M: DeserializeOwned> Frame<M> {
    /// Takes the next frame from `input` if all of it has arrived. An oversized one is refused by its header.
    pub fn decode(input: &mut BytesMut, limit: usize) -> Result<Option<Self>, Error> {
        let Some(mut header) = input.get(..HEADER) else { return Ok(None) };
        let kind = header.get_u8();
        let length = header.get_u32_le() as usize;
        if length > limit {
            return Err(Error::Malformed(format!("a frame of {length} bytes, over the limit of {limit}")));
        }
        let size = MIN_FRAME.max(HEADER + length);
        if input.len() < size {
            return Ok(None);
        }
        let payload = input.split_to(size).freeze().slice(HEADER..HEADER + length);
        let frame = match kind {
            MESSAGE => Self::Message(parse_message(&payload)?),
            DATA => Self::Bytes(Stream::Data, payload),
            STDERR => Self::Bytes(Stream::Stderr, payload),
            END => Self::End,
            _ => return Err(Error::Malformed(format!("a frame of unknown kind {kind}"))),
        };
        Ok(Some(frame))
    }
}

/// The error says only where the JSON is wrong, and repeats none of it.
fn parse_message<M: DeserializeOwned>(json: &[u8]) -> Result<M, Error> {
    let parsed = serde_json::from_slice(json);
    parsed.map_err(|error| Error::Malformed(format!("{:?} error at byte {}", error.classify(), error.column())))
}

/// The writing half of a call.
pub struct Sender(h2::SendStream<Bytes>);

impl Sender {
    pub fn new(stream: h2::SendStream<Bytes>) -> Self {
        Self(stream)
    }

    pub async fn message<M: Serialize>(&mut self, message: &M) -> Result<(), Error> {
        self.send(Frame::Message(message).encode()?).await
    }

    pub async fn bytes(&mut self, stream: Stream, mut bytes: Bytes) -> Result<(), Error> {
        while !bytes.is_empty() {
            let piece = bytes.split_to(bytes.len().min(MAX_DATA));
            self.send(Frame::<()>::Bytes(stream, piece).encode()?).await?;
        }
        Ok(())
    }

    pub async fn end(&mut self) -> Result<(), Error> {
        self.send(Frame::<()>::End.encode()?).await
    }

    /// Closes this half once what was sent has been delivered. A mere drop may discard that.
    pub fn finish(mut self) -> Result<(), Error> {
        Ok(self.0.send_data(Bytes::new(), true)?)
    }

    /// Completes when the peer has abandoned the call.
    pub async fn abandoned(&mut self) -> Error {
        poll_fn(|cx| self.0.poll_reset(cx)).await.map_or_else(Error::Transport, |_| Error::Closed)
    }

    /// Waits for the peer's window, so that nothing piles up here.
    async fn send(&mut self, mut encoded: Bytes) -> Result<(), Error> {
        while !encoded.is_empty() {
            self.0.reserve_capacity(encoded.len());
            let mut room = self.0.capacity();
            while room == 0 {
                room = poll_fn(|cx| self.0.poll_capacity(cx)).await.ok_or(Error::Closed)??;
            }
            self.0.send_data(encoded.split_to(room.min(encoded.len())), false)?;
        }
        Ok(())
    }
}

/// The reading half of a call.
pub struct Receiver {
    stream: h2::RecvStream,
    input: BytesMut,
    limit: usize,
}

impl Receiver {
    pub fn new(stream: h2::RecvStream, limit: usize) -> Self {
        Self { stream, input: BytesMut::new(), limit }
    }

    /// Gives the next frame. Loses nothing if it is cancelled.
    pub async fn next<M: DeserializeOwned>(&mut self) -> Result<Frame<M>, Error> {
        loop {
            if let Some(frame) = Frame::decode(&mut self.input, self.limit)? {
                return Ok(frame);
            }
            let bytes = self.stream.data().await.ok_or(Error::Closed)??;
            self.stream.flow_control().release_capacity(bytes.len())?;
            self.input.put_slice(&bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::Reply;

    fn frame() -> impl Strategy<Value = Frame<Reply>> {
        prop_oneof![
            Just(Frame::End),
            any::<u64>().prop_map(|offset| Frame::Message(Reply::Gap { offset })),
            vec(any::<u8>(), 0..600).prop_map(|bytes| Frame::Bytes(Stream::Data, bytes.into())),
            vec(any::<u8>(), 0..600).prop_map(|bytes| Frame::Bytes(Stream::Stderr, bytes.into())),
        ]
    }

    proptest! {
        #[test]
        fn frames_survive_any_split(frames in vec(frame(), 0..12), read_size in 1..700usize) {
            let wire: Vec<u8> = frames.iter().flat_map(|frame| frame.encode().unwrap()).collect();
            let mut input = BytesMut::new();
            let mut seen = Vec::new();
            for piece in wire.chunks(read_size) {
                input.put_slice(piece);
                while let Some(frame) = Frame::decode(&mut input, MAX_DATA).unwrap() {
                    seen.push(frame);
                }
            }
            prop_assert_eq!(seen, frames);
        }

        #[test]
        fn an_oversized_frame_is_refused_by_its_header(kind: u8, length in MAX_DATA as u32 + 1..) {
            let mut input = BytesMut::from(&[&[kind][..], &length.to_le_bytes()].concat()[..]);
            prop_assert!(Frame::<Reply>::decode(&mut input, MAX_DATA).is_err());
        }
    }
}
