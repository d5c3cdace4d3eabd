//! Takes the host's connections by vsock. A program in the guest can connect too, by loopback, and is turned away.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::task::{Context, Poll, ready};

use mayfly_protocol::CONTROL_PORT;
use nix::sys::socket::{
    AddressFamily, Backlog, SockFlag, SockType, VsockAddr, accept4, bind, getpeername, listen, socket,
};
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
            let Ok(accepted) = ready.try_io(|listener| Ok(accept4(listener, FLAGS)?)) else { continue };
            let connection = accepted?;
            let peer = getpeername::<VsockAddr>(connection.as_raw_fd());
            if peer.is_ok_and(|peer| peer.cid() == libc::VMADDR_CID_HOST) {
                return Poll::Ready(register(connection.into()));
            }
        }
    }
}
