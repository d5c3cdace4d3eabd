//! Takes the host's connections by vsock. The kernel has no loopback for it, so no other can come.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::task::{Context, Poll, ready};

use mayfly_protocol::CONTROL_PORT;
use nix::sys::socket::{AddressFamily, Backlog, SockFlag, SockType, VsockAddr, accept4, bind, listen, socket};
use tokio::io::unix::AsyncFd;

use crate::system::register;

const FLAGS: SockFlag = SockFlag::SOCK_NONBLOCK.union(SockFlag::SOCK_CLOEXEC);

pub struct Listener(AsyncFd<File>);

impl Listener {
    pub fn bind() -> io::Result<Self> {
        let socket = socket(AddressFamily::Vsock, SockType::Stream, FLAGS, None)?;
        bind(socket.as_raw_fd(), &VsockAddr::new(libc::VMADDR_CID_ANY, CONTROL_PORT))?;
        listen(&socket, Backlog::MAXCONN)?;
        register(socket.into()).map(Self)
    }

    pub fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<AsyncFd<File>>> {
        loop {
            let mut ready = ready!(self.0.poll_read_ready(cx))?;
            if let Ok(accepted) = ready.try_io(|listener| Ok(accept4(listener, FLAGS)?)) {
                return Poll::Ready(register(accepted?.into()));
            }
        }
    }
}
