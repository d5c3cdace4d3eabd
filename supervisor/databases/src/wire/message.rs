//! The messages that follow a connection's opening: a tag, a length and a body.

use bytes::BufMut;
use mayfly_types::{Code, Error, Result};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub const AUTHENTICATION: u8 = b'R';
pub const BACKEND_KEY: u8 = b'K';
pub const DATA_ROW: u8 = b'D';
pub const ERROR: u8 = b'E';
pub const PASSWORD: u8 = b'p';
pub const READY: u8 = b'Z';
const NEGOTIATE_VERSION: u8 = b'v';
const QUERY: u8 = b'Q';
const TERMINATE: u8 = b'X';

/// The largest message that is read here. What a session passes on is never read.
const MAX_BODY_BYTES: usize = 64 * 1024;
const LENGTH_BYTES: usize = 4;

/// The steps of authentication that a server announces.
#[derive(Clone, Copy)]
pub enum Authentication {
    Done = 0,
    OfferSasl = 10,
    ContinueSasl = 11,
    FinishSasl = 12,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Message {
    pub tag: u8,
    pub body: Vec<u8>,
}

/// Reads a length that counts itself, and then the body.
pub(super) async fn read_body(stream: &mut (impl AsyncRead + Unpin)) -> Result<Vec<u8>> {
    let length = stream.read_u32().await? as usize;
    if !(LENGTH_BYTES..=LENGTH_BYTES + MAX_BODY_BYTES).contains(&length) {
        return Err(Error::invalid(format!("a message has {length} bytes; the limit is {MAX_BODY_BYTES}")));
    }
    let mut body = vec![0; length - LENGTH_BYTES];
    stream.read_exact(&mut body).await?;
    Ok(body)
}

pub(super) fn with_length(body: &[u8]) -> Vec<u8> {
    let length = (LENGTH_BYTES + body.len()) as u32;
    [&length.to_be_bytes(), body].concat()
}

pub(super) fn put_text(body: &mut Vec<u8>, text: &str) {
    body.extend(text.bytes().filter(|byte| *byte != 0));
    body.put_u8(0);
}

/// Writes bytes, and sends them on at once.
pub async fn send(stream: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> Result<()> {
    stream.write_all(bytes).await?;
    Ok(stream.flush().await?)
}

impl Message {
    pub async fn read(stream: &mut (impl AsyncRead + Unpin)) -> Result<Self> {
        let tag = stream.read_u8().await?;
        Ok(Self { tag, body: read_body(stream).await? })
    }

    pub fn encode(&self) -> Vec<u8> {
        [vec![self.tag], with_length(&self.body)].concat()
    }

    pub fn authentication(step: Authentication, data: &[u8]) -> Self {
        Self { tag: AUTHENTICATION, body: [&(step as u32).to_be_bytes(), data].concat() }
    }

    /// Tells a client that only version 3.0 is spoken, with none of these extensions.
    pub fn negotiation(version: u32, extensions: &[&str]) -> Self {
        let mut body = Vec::new();
        body.put_u32(version);
        body.put_u32(extensions.len() as u32);
        for name in extensions {
            put_text(&mut body, name);
        }
        Self { tag: NEGOTIATE_VERSION, body }
    }

    pub fn query(sql: &str) -> Self {
        let mut body = Vec::new();
        put_text(&mut body, sql);
        Self { tag: QUERY, body }
    }

    pub fn terminate() -> Self {
        Self { tag: TERMINATE, body: Vec::new() }
    }

    /// Makes the error that ends a connection, with the SQLSTATE that PostgreSQL gives for the same cause.
    pub fn refusal(error: &Error) -> Self {
        let state = match error.code {
            Code::Unauthorized => "28P01",
            Code::Forbidden => "28000",
            Code::NotFound => "3D000",
            Code::TooManyCalls => "53300",
            Code::InvalidRequest => "08P01",
            _ => "57P03",
        };
        let mut body = Vec::new();
        for (field, text) in [(b'S', "FATAL"), (b'V', "FATAL"), (b'C', state), (b'M', &error.error)] {
            body.put_u8(field);
            put_text(&mut body, text);
        }
        body.put_u8(0);
        Self { tag: ERROR, body }
    }

    /// Gives the main text of an error.
    pub fn error_text(&self) -> String {
        let text = self.body.split(|byte| *byte == 0).find_map(|field| field.strip_prefix(b"M"));
        format!("{:.500}", String::from_utf8_lossy(text.unwrap_or_default()))
    }

    /// Gives the value of a row that has one column, which follows the count of columns and its own length.
    pub fn only_column(&self) -> String {
        String::from_utf8_lossy(self.body.get(2 + LENGTH_BYTES..).unwrap_or_default()).into()
    }
}
