//! The virtio-serial port, or the latest connection by vsock, seen as a series of sessions.

use std::fs::{self, File};
use std::future::poll_fn;
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use mayfly_protocol::CONTROL_VARIABLE;
use mayfly_protocol::link::{Nonce, Packet, greeting, next_packet};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

use super::vsock::Listener;
use crate::system::register;

const NAME: &str = "mayfly.control";

/// Reads and writes belong to the current session. A read gives end-of-file when that is over.
pub struct Port {
    file: AsyncFd<File>,
    listener: Option<Listener>,
    /// The connection that ended the last session, and takes the place of `file` for the next.
    successor: Option<AsyncFd<File>>,
    scratch: Box<[u8]>,
    /// Bytes that have been read, and are not yet a whole packet.
    input: BytesMut,
    /// What is left of the last packet of data.
    payload: Bytes,
    /// The hello that ended the last session and begins the next.
    hello: Option<Nonce>,
}

fn find_device() -> io::Result<Option<PathBuf>> {
    for entry in fs::read_dir("/sys/class/virtio-ports")? {
        let entry = entry?;
        if fs::read_to_string(entry.path().join("name")).is_ok_and(|name| name.trim() == NAME) {
            return Ok(Some(Path::new("/dev").join(entry.file_name())));
        }
    }
    Ok(None)
}

async fn open_device() -> io::Result<AsyncFd<File>> {
    // The driver learns of its ports a moment after boot.
    loop {
        match find_device()? {
            Some(device) => {
                return register(File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(device)?);
            }
            None => tokio::time::sleep(Duration::from_millis(5)).await,
        }
    }
}

impl Port {
    pub async fn open() -> io::Result<Self> {
        let listener = std::env::var_os(CONTROL_VARIABLE).map(|_| Listener::bind()).transpose()?;
        let file = match &listener {
            Some(listener) => poll_fn(|cx| listener.poll_accept(cx)).await?,
            None => open_device().await?,
        };
        Ok(Self {
            file,
            listener,
            successor: None,
            scratch: vec![0; 64 * 1024].into(),
            input: BytesMut::new(),
            payload: Bytes::new(),
            hello: None,
        })
    }

    /// A snapshot breaks a connection without waking whoever waits on it, so the next one ends its session.
    fn is_superseded(&mut self, cx: &mut Context<'_>) -> io::Result<bool> {
        if self.successor.is_none()
            && let Some(listener) = &self.listener
            && let Poll::Ready(accepted) = listener.poll_accept(cx)
        {
            self.successor = Some(accepted?);
        }
        Ok(self.successor.is_some())
    }

    /// Waits for the host to begin a session, and greets it.
    pub async fn accept(&mut self) -> io::Result<()> {
        let mut pause = Duration::from_millis(1);
        loop {
            self.payload.clear();
            let connected = match self.hello.take() {
                Some(nonce) if self.write_all(&greeting(nonce)).await.is_ok() => return Ok(()),
                Some(_) => false,
                None => poll_fn(|cx| self.poll_packet(cx)).await?,
            };
            if !connected && let Some(listener) = &self.listener {
                self.file = match self.successor.take() {
                    Some(file) => file,
                    None => poll_fn(|cx| listener.poll_accept(cx)).await?,
                };
                self.input.clear();
            } else if !connected {
                // No event says that the host is back, and tokio never forgets a hang-up: register afresh.
                tokio::time::sleep(pause).await;
                pause = (pause * 2).min(Duration::from_millis(200));
                self.file = register(self.file.get_ref().try_clone()?)?;
            }
        }
    }

    /// Takes in one packet. Gives false while the host is not connected.
    fn poll_packet(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<bool>> {
        loop {
            match next_packet(&mut self.input) {
                Some(Packet::Hello(nonce)) => self.hello = Some(nonce),
                Some(Packet::Data(payload)) => self.payload = payload,
                None if self.is_superseded(cx)? => return Poll::Ready(Ok(false)),
                None => {
                    let mut ready = ready!(self.file.poll_read_ready(cx))?;
                    if ready.ready().is_read_closed() {
                        return Poll::Ready(Ok(false));
                    }
                    match ready.try_io(|file| file.get_ref().read(&mut self.scratch)) {
                        Ok(Ok(0)) => return Poll::Ready(Ok(false)),
                        Ok(Err(_)) if self.listener.is_some() => return Poll::Ready(Ok(false)),
                        Ok(length) => self.input.extend_from_slice(&self.scratch[..length?]),
                        Err(_would_block) => {}
                    }
                    continue;
                }
            }
            return Poll::Ready(Ok(true));
        }
    }
}

impl AsyncRead for Port {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        while self.payload.is_empty() && self.hello.is_none() && ready!(self.poll_packet(cx))? {}
        let length = self.payload.len().min(buf.remaining());
        buf.put_slice(&self.payload.split_to(length));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Port {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        if self.is_superseded(cx)? {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        loop {
            let mut ready = ready!(self.file.poll_write_ready(cx))?;
            if ready.ready().is_write_closed() {
                return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
            }
            match ready.try_io(|file| file.get_ref().write(buf)) {
                Ok(result) => return Poll::Ready(result),
                Err(_would_block) => {}
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
