//! A client of the appliance's host agent, which does what the supervisor is not privileged to.

use axum::body::Body;
use futures_util::{Stream, StreamExt, TryStreamExt};
use hyper::body::Body as _;
use mayfly_types::appliance::{AGENT_SOCKET, MAX_BUNDLE_BYTES, Order};
use mayfly_types::{Code, Error, Result};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

use crate::backend::Backend;
use crate::http::extract;

const PIECE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(60);

pub struct Agent {
    reader: BufReader<OwnedReadHalf>,
    writer: OwnedWriteHalf,
}

fn broken(error: impl std::fmt::Display) -> Error {
    Error::internal(format!("the host agent does not answer: {error}"))
}

async fn answer<T: DeserializeOwned>(reader: &mut BufReader<OwnedReadHalf>) -> Result<T> {
    let mut line = String::new();
    reader.read_line(&mut line).await.map_err(broken)?;
    serde_json::from_str(&line).map_err(broken)?
}

impl Backend {
    pub(crate) fn require_appliance(&self) -> Result<()> {
        self.console_key
            .as_ref()
            .map(drop)
            .ok_or_else(|| Code::Unsupported.with("this supervisor is not on a Mayfly appliance"))
    }

    pub(crate) async fn order(&self, order: &Order) -> Result<Agent> {
        self.require_appliance()?;
        let (reader, mut writer) = UnixStream::connect(AGENT_SOCKET).await.map_err(broken)?.into_split();
        writer.write_all(format!("{}\n", serde_json::json!(order)).as_bytes()).await.map_err(broken)?;
        Ok(Agent { reader: BufReader::new(reader), writer })
    }
}

impl Agent {
    pub async fn answer<T: DeserializeOwned>(mut self) -> Result<T> {
        answer(&mut self.reader).await
    }

    /// The agent may refuse before it has read everything. The rest is still taken, so that the caller hears why.
    pub async fn upload<T: DeserializeOwned>(mut self, body: Body) -> Result<T> {
        let mut pieces = std::pin::pin!(extract::pieces(body));
        let mut left = MAX_BUNDLE_BYTES;
        let mut is_heard = true;
        let late = |_| Code::RequestTimeout.with(format!("the upload stalled for {PIECE_TIMEOUT:?}"));
        while let Some(piece) = tokio::time::timeout(PIECE_TIMEOUT, pieces.next()).await.map_err(late)?.transpose()? {
            left = left.checked_sub(piece.len() as u64).ok_or_else(too_large)?;
            is_heard = is_heard && self.writer.write_all(&piece).await.is_ok();
        }
        drop(self.writer);
        answer(&mut self.reader).await
    }

    pub async fn download(mut self) -> Result<impl Stream<Item = Result<bytes::Bytes>>> {
        answer::<()>(&mut self.reader).await?;
        // The agent goes on only while it is listened to.
        let listening = self.writer;
        Ok(tokio_util::io::ReaderStream::new(self.reader).map_err(move |error| {
            let _held = &listening;
            broken(error)
        }))
    }
}

/// Refuses an upload that says that it is too large, before any of it is read.
pub fn require_bounded(body: &Body) -> Result<()> {
    if body.size_hint().lower() > MAX_BUNDLE_BYTES {
        return Err(too_large());
    }
    Ok(())
}

fn too_large() -> Error {
    Code::TooLarge.with(format!("a bundle or a pack is at most {MAX_BUNDLE_BYTES} bytes"))
}
