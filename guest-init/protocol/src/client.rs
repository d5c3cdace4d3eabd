//! The host's side of a session.

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::error::Error;
use crate::frame::{Frame, MAX_CALLS, MAX_DATA, Receiver, STREAM_WINDOW, Sender};
use crate::link::{HostLink, Nonce};
use crate::message::{Reply, Request};

/// A session with guest-init. Clones share it.
#[derive(Clone)]
pub struct Guest(SendRequest<Bytes>);

impl Guest {
    /// Starts a session. The future drives it and completes when it breaks.
    pub async fn connect<S>(stream: S, nonce: Nonce) -> Result<(Self, impl Future<Output = Error>), Error>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let (requests, connection) = h2::client::Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(STREAM_WINDOW * (MAX_CALLS + 1))
            .max_frame_size(2 * MAX_DATA as u32)
            .max_send_buffer_size(STREAM_WINDOW as usize)
            .max_header_list_size(1024)
            .data_frame_budget(1 << 20)
            .enable_push(false)
            .handshake(HostLink::new(stream, nonce))
            .await?;
        let session = async {
            match connection.await {
                Ok(()) => Error::Closed,
                Err(error) => Error::Transport(error),
            }
        };
        Ok((Self(requests), session))
    }

    /// Sends a request. Dropping both halves abandons the call.
    pub async fn open(&self, request: &Request) -> Result<(Sender, Call), Error> {
        let head = http::Request::post("http://g/").body(()).map_err(|error| Error::Malformed(error.to_string()))?;
        let mut requests = self.0.clone().ready().await?;
        let (response, stream) = requests.send_request(head, false)?;
        let mut sender = Sender::new(stream);
        sender.message(request).await?;
        Ok((sender, Call { response, receiver: None }))
    }

    /// Makes a call that has one reply.
    pub async fn ask(&self, request: &Request) -> Result<Reply, Error> {
        let (_sender, mut call) = self.open(request).await?;
        call.reply().await
    }

    /// Makes a call whose reply is `Done`.
    pub async fn tell(&self, request: &Request) -> Result<(), Error> {
        let (_sender, mut call) = self.open(request).await?;
        call.done().await
    }
}

/// What guest-init sends back for one request.
pub struct Call {
    response: ResponseFuture,
    receiver: Option<Receiver>,
}

impl Call {
    /// Gives the next frame, or a fault as an error. Loses nothing if it is cancelled.
    pub async fn next(&mut self) -> Result<Frame<Reply>, Error> {
        let receiver = match &mut self.receiver {
            Some(receiver) => receiver,
            empty => {
                let response = (&mut self.response).await?;
                empty.insert(Receiver::new(response.into_body(), MAX_DATA))
            }
        };
        match receiver.next().await? {
            Frame::Message(Reply::Fault(fault)) => Err(fault.into()),
            frame => Ok(frame),
        }
    }

    pub async fn reply(&mut self) -> Result<Reply, Error> {
        match self.next().await? {
            Frame::Message(reply) => Ok(reply),
            _ => Err(Error::unexpected()),
        }
    }

    pub async fn done(&mut self) -> Result<(), Error> {
        match self.reply().await? {
            Reply::Done => Ok(()),
            _ => Err(Error::unexpected()),
        }
    }
}
