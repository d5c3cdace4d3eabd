//! The resolver that each guest sees at its gateway. It listens inside the slot, so it knows whose policy applies,
//! and asks from the host, so the host's own servers need not be open to guests.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use hickory_proto::op::{Edns, Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, Name, RData, RecordType};
use mayfly_types::config::Config;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::egress::Egress;

/// Queries and connections of one guest at a time.
const MAX_IN_FLIGHT: usize = 32;
const MAX_DATAGRAM: u16 = 1232;
const UPSTREAM_TIMEOUT: Duration = Duration::from_secs(2);
const CONNECTION_LIFE: Duration = Duration::from_secs(20);

/// The name servers in the text of a resolv.conf. With none, the C library asks this host.
fn servers_in(resolv_conf: &str) -> Vec<SocketAddr> {
    let address = |line: &str| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse::<IpAddr>().ok();
    let listed: Vec<_> = resolv_conf.lines().filter_map(address).map(|ip| SocketAddr::new(ip, 53)).collect();
    if listed.is_empty() { vec![(Ipv4Addr::LOCALHOST, 53).into()] } else { listed }
}

pub struct Sockets {
    udp: UdpSocket,
    tcp: TcpListener,
}

impl Sockets {
    /// Binds in the calling thread's namespace.
    pub fn bind() -> Result<Self> {
        let everywhere = (Ipv4Addr::UNSPECIFIED, 53);
        let udp = std::net::UdpSocket::bind(everywhere).context("cannot bind the slot's resolver")?;
        let tcp = std::net::TcpListener::bind(everywhere).context("cannot bind the slot's resolver")?;
        udp.set_nonblocking(true)?;
        tcp.set_nonblocking(true)?;
        Ok(Self { udp: UdpSocket::from_std(udp)?, tcp: TcpListener::from_std(tcp)? })
    }
}

#[derive(Clone)]
pub struct Resolver {
    pub name_servers: Arc<NameServers>,
    pub egress: Arc<Egress>,
}

impl Resolver {
    /// Dropping this future drops the queries under way too.
    pub async fn serve(self, sockets: Sockets) {
        let udp = Arc::new(sockets.udp);
        let mut tasks = JoinSet::new();
        let mut datagram = [0; MAX_DATAGRAM as usize];
        loop {
            let has_room = tasks.len() < MAX_IN_FLIGHT;
            let accepted = tokio::select! {
                Some(done) = tasks.join_next() => {
                    if let Ok(Err(error)) = done {
                        tracing::debug!("a guest's DNS query failed: {error:#}");
                    }
                    continue;
                }
                received = udp.recv_from(&mut datagram), if has_room => received.map(|(length, guest)| {
                    let resolver = self.clone();
                    let udp = udp.clone();
                    let question = datagram[..length].to_vec();
                    tasks.spawn(async move { Ok(udp.send_to(&resolver.answer(&question, false).await?, guest).await.map(drop)?) })
                }),
                connection = sockets.tcp.accept(), if has_room => connection.map(|(stream, _)| {
                    let resolver = self.clone();
                    tasks.spawn(async move { timeout(CONNECTION_LIFE, resolver.converse(stream)).await? })
                }),
            };
            if let Err(error) = accepted {
                tracing::warn!("a slot's resolver cannot receive: {error}");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }

    async fn converse(&self, mut guest: TcpStream) -> Result<()> {
        while guest.peek(&mut [0]).await? > 0 {
            let question = receive(&mut guest).await?;
            transmit(&mut guest, &self.answer(&question, true).await?).await?;
        }
        Ok(())
    }

    async fn answer(&self, question: &[u8], by_tcp: bool) -> Result<Vec<u8>> {
        let question = Message::from_vec(question)?;
        let empty = |code| {
            let mut reply = Message::error_msg(question.metadata.id, question.metadata.op_code, code);
            reply.metadata.recursion_desired = question.metadata.recursion_desired;
            reply.metadata.recursion_available = true;
            reply.add_queries(question.queries.first().cloned());
            Ok(reply.to_vec()?)
        };
        let query = match &question.queries[..] {
            [query] if question.metadata.op_code == OpCode::Query && is_ordinary(query) => query,
            _ => return empty(ResponseCode::NotImp),
        };
        if !self.egress.allows_name(&query.name).await {
            return empty(ResponseCode::Refused);
        }
        // A guest has no IPv6 to use an answer with.
        if query.query_type == RecordType::AAAA {
            return empty(ResponseCode::NoError);
        }
        match self.name_servers.ask(query, question.max_payload(), by_tcp).await {
            Ok((mut bytes, answer)) => {
                self.egress.learn(&query.name, addresses_in(&answer)).await?;
                bytes[..2].copy_from_slice(&question.metadata.id.to_be_bytes());
                Ok(bytes)
            }
            Err(error) => {
                tracing::debug!("no DNS server answered: {error:#}");
                empty(ResponseCode::ServFail)
            }
        }
    }
}

/// The servers that the host asks.
pub struct NameServers {
    servers: Vec<SocketAddr>,
    search: Vec<String>,
}

impl NameServers {
    pub fn new(config: &Config) -> Result<Self> {
        let mut servers = config.dns_servers()?;
        if servers.is_empty() {
            servers = servers_in(&std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default());
        }
        Ok(Self { servers, search: config.dns_search.clone() })
    }

    /// The IPv4 addresses of `name`, or else of that name in a search domain.
    pub async fn addresses(&self, name: &str) -> Result<Vec<Ipv4Addr>> {
        for name in std::iter::once(name.to_owned()).chain(self.search.iter().map(|domain| format!("{name}.{domain}")))
        {
            let query = Query::query(Name::from_ascii(name)?, RecordType::A);
            let found = addresses_in(&self.ask(&query, MAX_DATAGRAM, false).await?.1);
            if !found.is_empty() {
                return Ok(found);
            }
        }
        Ok(Vec::new())
    }

    /// Only the name and type go out; nothing else that the guest wrote can carry data past the policy.
    async fn ask(&self, query: &Query, max_payload: u16, by_tcp: bool) -> Result<(Vec<u8>, Message)> {
        let mut question =
            Message::new(u16::from_ne_bytes(mayfly_types::random_bytes()), MessageType::Query, OpCode::Query);
        question.metadata.recursion_desired = true;
        question.add_query(query.clone());
        if max_payload > 512 {
            let mut edns = Edns::new();
            edns.set_max_payload(max_payload.min(MAX_DATAGRAM));
            question.set_edns(edns);
        }
        let encoded = question.to_vec()?;
        let mut outcome = Err(anyhow!("none is configured"));
        for server in &self.servers {
            outcome = async {
                let bytes = timeout(UPSTREAM_TIMEOUT, exchange(*server, &encoded, by_tcp)).await??;
                let answer = Message::from_vec(&bytes)?;
                anyhow::ensure!(answer.metadata.id == question.metadata.id, "{server} answered another question");
                Ok((bytes, answer))
            }
            .await;
            let unhelpful = [ResponseCode::ServFail, ResponseCode::Refused];
            if outcome.as_ref().is_ok_and(|(_, answer)| !unhelpful.contains(&answer.metadata.response_code)) {
                break;
            }
        }
        outcome
    }
}

fn addresses_in(answer: &Message) -> Vec<Ipv4Addr> {
    answer
        .answers
        .iter()
        .filter_map(|record| if let RData::A(address) = &record.data { Some(address.0) } else { None })
        .collect()
}

fn is_ordinary(query: &Query) -> bool {
    query.query_class == DNSClass::IN && !matches!(query.query_type, RecordType::AXFR | RecordType::IXFR)
}

async fn exchange(server: SocketAddr, question: &[u8], by_tcp: bool) -> Result<Vec<u8>> {
    if by_tcp {
        let mut stream = TcpStream::connect(server).await?;
        transmit(&mut stream, question).await?;
        return receive(&mut stream).await;
    }
    let anywhere: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((anywhere, 0)).await?;
    socket.connect(server).await?;
    socket.send(question).await?;
    let mut answer = Vec::with_capacity(4096);
    socket.recv_buf(&mut answer).await?;
    Ok(answer)
}

async fn receive(stream: &mut TcpStream) -> Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

async fn transmit(stream: &mut TcpStream, message: &[u8]) -> Result<()> {
    Ok(stream.write_all(&[&u16::try_from(message.len())?.to_be_bytes(), message].concat()).await?)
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
