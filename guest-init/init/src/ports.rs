//! Connections to servers in the guest. They are made from inside, so they reach those on its loopback too.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bytes::BytesMut;
use mayfly_protocol::frame::{Frame, MAX_DATA, Receiver, Sender, Stream};
use mayfly_protocol::{Error, Fault, FaultKind, GUEST_ADDRESS, Reply};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::system::boot::OWN_PROC;

const DIAL_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(20);
/// The state of a listening socket, as /proc/net/tcp has it.
const LISTENING: &str = "0A";

pub fn listening() -> Result<Vec<u16>, Fault> {
    let mut ports = BTreeSet::new();
    for table in ["tcp", "tcp6"] {
        let table = format!("{OWN_PROC}/net/{table}");
        let text = std::fs::read_to_string(&table).map_err(|error| Fault::io(format!("read {table}"), error))?;
        let port = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, local, _, LISTENING, ..] => u16::from_str_radix(local.rsplit(':').next()?, 16).ok(),
            _ => None,
        };
        ports.extend(text.lines().filter_map(port));
    }
    // As many as fit in one reply.
    Ok(ports.into_iter().take(MAX_DATA / 8).collect())
}

async fn dial(port: u16) -> Result<TcpStream, Fault> {
    for address in [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into(), GUEST_ADDRESS.into()] {
        if let Ok(stream) = TcpStream::connect((address, port)).await {
            stream.set_nodelay(true).map_err(|error| Fault::io("tune the connection", error))?;
            return Ok(stream);
        }
    }
    Err(Fault::new(FaultKind::PortClosed, format!("nothing in the sandbox is listening on port {port}")))
}

/// Joins a call to a server's port. Goes on until both sides have ended, or the host has abandoned the call.
pub async fn connect(port: u16, sender: &mut Sender, receiver: &mut Receiver) -> Result<(), Error> {
    let stream = tokio::select! {
        stream = dial(port) => stream?,
        () = tokio::time::sleep(DIAL_TIMEOUT) => {
            let message = format!("the server on port {port} accepts no connection");
            return Err(Fault::new(FaultKind::PortClosed, message).into());
        }
        error = sender.abandoned() => return Err(error),
    };
    sender.message(&Reply::Done).await?;
    let (mut from_server, mut to_server) = stream.into_split();
    let inward = async {
        // A server may answer and close without reading, and its answer must still be delivered.
        let mut server_reads = true;
        while let Frame::<Reply>::Bytes(_, bytes) = receiver.next().await? {
            server_reads = server_reads && to_server.write_all(&bytes).await.is_ok();
        }
        drop(to_server);
        Ok(())
    };
    let outward = async {
        loop {
            let mut bytes = BytesMut::with_capacity(MAX_DATA / 2);
            let read = tokio::select! {
                read = from_server.read_buf(&mut bytes) => read,
                error = sender.abandoned() => return Err(error),
            };
            match read.map_err(|error| Fault::io("read from the server", error))? {
                0 => return sender.end().await,
                _ => sender.bytes(Stream::Data, bytes.freeze()).await?,
            }
        }
    };
    tokio::try_join!(inward, outward)?;
    Ok(())
}
