//! Passes a stream of bytes to or from a guest, in pieces. The host never holds or interprets the whole.

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use mayfly_protocol::Reply;
use mayfly_protocol::frame::{self, Frame, Sender};
use mayfly_types::Result;

use crate::guest::access::{Access, OpenCall, unexpected};

impl Access {
    /// Sends `body`, and gives the guest's reply. A refusal may come at any time, and ends the upload.
    pub(super) async fn upload(&self, mut call: OpenCall, body: impl Stream<Item = Result<Bytes>>) -> Result<Reply> {
        tokio::select! {
            reply = self.wait(call.receiver.reply()) => reply,
            Err(error) = send(&mut call.sender, body) => Err(error),
        }
    }

    /// Gives the bytes of the rest of a call. The stream ends in an error if they did not all arrive.
    pub(super) fn download(self, call: OpenCall) -> impl Stream<Item = Result<Bytes>> {
        futures_util::stream::try_unfold((self, call), |(access, mut call)| async move {
            match access.promptly(call.receiver.next()).await? {
                Frame::Bytes(_, bytes) => Ok(Some((bytes, (access, call)))),
                Frame::End => Ok(None),
                Frame::Message(_) => Err(unexpected()),
            }
        })
    }
}

/// Sends `body` and its end. This fails only if `body` does: if a send fails, the guest's reply says why.
async fn send(sender: &mut Sender, body: impl Stream<Item = Result<Bytes>>) -> Result<()> {
    let mut body = std::pin::pin!(body);
    let sent = loop {
        let Some(bytes) = body.next().await else { break sender.end().await };
        if let Err(error) = sender.bytes(frame::Stream::Data, bytes?).await {
            break Err(error);
        }
    };
    if let Err(error) = sent {
        tracing::trace!("the guest stopped taking an upload: {error}");
    }
    Ok(())
}
