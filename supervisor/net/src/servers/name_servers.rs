//! The DNS client with which the host asks its name servers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use hickory_proto::op::{Edns, Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{Name, RData, RecordType};
use mayfly_types::config::Config;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

pub(super) const MAX_DATAGRAM: u16 = 1232;
/// The most that a datagram may carry without EDNS.
const PLAIN_DATAGRAM: u16 = 512;
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub(super) enum Transport {
    Udp,
    Tcp,
}

/// A name server's answer.
pub(super) struct Answer {
    /// The answer as it was received.
    pub bytes: Vec<u8>,
    message: Message,
}

impl Answer {
    pub fn addresses(&self) -> Vec<Ipv4Addr> {
        let mut addresses = Vec::new();
        for record in &self.message.answers {
            if let RData::A(address) = &record.data {
                addresses.push(address.0);
            }
        }
        addresses
    }

    /// Tells whether another server might do better.
    fn is_failure(&self) -> bool {
        matches!(self.message.metadata.response_code, ResponseCode::ServFail | ResponseCode::Refused)
    }
}

/// The servers that the host asks.
pub struct NameServers {
    servers: Vec<SocketAddr>,
    search_domains: Vec<String>,
}

impl NameServers {
    pub fn new(config: &Config) -> Result<Self> {
        let mut servers = config.dns_servers()?;
        if servers.is_empty() {
            servers = servers_in(&std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default());
        }
        Ok(Self { servers, search_domains: config.dns_search.clone() })
    }

    /// Gives the IPv4 addresses of `name`, or else of that name in the first search domain that has any.
    pub async fn addresses(&self, name: &str) -> Result<Vec<Ipv4Addr>> {
        let mut candidates = vec![name.to_owned()];
        candidates.extend(self.search_domains.iter().map(|domain| format!("{name}.{domain}")));
        for candidate in candidates {
            let query = Query::query(Name::from_ascii(candidate)?, RecordType::A);
            let found = self.ask(&query, MAX_DATAGRAM, Transport::Udp).await?.addresses();
            if !found.is_empty() {
                return Ok(found);
            }
        }
        Ok(Vec::new())
    }

    /// Asks each server in turn until one does not fail, and otherwise gives the outcome from the last.
    ///
    /// Only the name and the type go out, so nothing else that a guest wrote can carry data past its policy.
    pub(super) async fn ask(&self, query: &Query, max_payload: u16, transport: Transport) -> Result<Answer> {
        let id = u16::from_ne_bytes(mayfly_types::random_bytes());
        let question = encode_question(id, query, max_payload)?;
        let mut outcome = Err(anyhow!("none is configured"));
        for server in &self.servers {
            outcome = ask_one(*server, id, &question, transport).await;
            if outcome.as_ref().is_ok_and(|answer| !answer.is_failure()) {
                break;
            }
        }
        outcome
    }
}

/// Gives the name servers in the text of a resolv.conf. With none, the C library asks this host, and so does this.
fn servers_in(resolv_conf: &str) -> Vec<SocketAddr> {
    let address = |line: &str| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse::<IpAddr>().ok();
    let listed: Vec<_> = resolv_conf.lines().filter_map(address).map(|ip| SocketAddr::new(ip, 53)).collect();
    if listed.is_empty() { vec![(Ipv4Addr::LOCALHOST, 53).into()] } else { listed }
}

fn encode_question(id: u16, query: &Query, max_payload: u16) -> Result<Vec<u8>> {
    let mut question = Message::new(id, MessageType::Query, OpCode::Query);
    question.metadata.recursion_desired = true;
    question.add_query(query.clone());
    if max_payload > PLAIN_DATAGRAM {
        let mut edns = Edns::new();
        edns.set_max_payload(max_payload.min(MAX_DATAGRAM));
        question.set_edns(edns);
    }
    Ok(question.to_vec()?)
}

async fn ask_one(server: SocketAddr, id: u16, question: &[u8], transport: Transport) -> Result<Answer> {
    let bytes = match transport {
        Transport::Udp => timeout(TIMEOUT, exchange_by_udp(server, question)).await??,
        Transport::Tcp => timeout(TIMEOUT, exchange_by_tcp(server, question)).await??,
    };
    let message = Message::from_vec(&bytes)?;
    ensure!(message.metadata.id == id, "{server} answered another question");
    Ok(Answer { bytes, message })
}

async fn exchange_by_udp(server: SocketAddr, question: &[u8]) -> Result<Vec<u8>> {
    let anywhere: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((anywhere, 0)).await?;
    socket.connect(server).await?;
    socket.send(question).await?;
    let mut answer = Vec::with_capacity(4096);
    socket.recv_buf(&mut answer).await?;
    Ok(answer)
}

async fn exchange_by_tcp(server: SocketAddr, question: &[u8]) -> Result<Vec<u8>> {
    let mut stream = TcpStream::connect(server).await?;
    write_message(&mut stream, question).await?;
    read_message(&mut stream).await
}

/// Reads a DNS message from a stream, where each is preceded by its length.
pub(super) async fn read_message(stream: &mut TcpStream) -> Result<Vec<u8>> {
    let length = stream.read_u16().await?;
    let mut message = vec![0; length.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

/// Writes a DNS message to a stream, preceded by its length.
pub(super) async fn write_message(stream: &mut TcpStream, message: &[u8]) -> Result<()> {
    let length = u16::try_from(message.len())?;
    let framed = [&length.to_be_bytes(), message].concat();
    stream.write_all(&framed).await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn servers_come_from_resolv_conf() {
        let found = super::servers_in(
            "# nameserver 1.1.1.1\nsearch x\nnameserver\t192.0.2.1 # a\r\nnameserver ::1\nnameserver\n",
        );
        assert_eq!(found, ["192.0.2.1:53".parse().unwrap(), "[::1]:53".parse().unwrap()]);
    }
}
