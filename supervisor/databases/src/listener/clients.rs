//! Serves a client from outside: TLS, then its password, and only then its database.

use std::sync::Arc;

use mayfly_types::tls::crypto;
use mayfly_types::{Code, Error, Result, random_bytes};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsAcceptor;

use crate::listener::relay::{LOGIN_TIMEOUT, Stream, cancel, negotiate, refuse, relay, timed_out};
use crate::model::scram::{Exchange, MECHANISM, Verifier};
use crate::service::access::{Admission, wrong_password};
use crate::service::databases::Databases;
use crate::wire::message::{self, Authentication, Message, send};
use crate::wire::opening::{Opening, Startup, encode_cancel};

/// Tells PostgreSQL's clients from those of HTTP and TLS. Their first byte is the highest of a small length.
pub fn is_first_byte_of_client(byte: u8) -> bool {
    byte == 0
}

/// The hosts of a fleet, to which a control plane passes its clients on.
#[async_trait::async_trait]
pub trait DatabaseHosts: Sync {
    /// Connects to the host that has the database of this user.
    async fn connect(&self, user: &str) -> Result<Box<dyn Stream>>;

    /// Sends a message to each host that has databases, and waits for them to hang up.
    async fn send_to_all(&self, message: &[u8]) -> Result<()>;
}

/// A client whose encryption has been settled.
struct Greeted {
    client: Box<dyn Stream>,
    opening: Result<Opening>,
}

pub struct Listener {
    tls: TlsAcceptor,
    requires_tls: bool,
}

/// Makes a certificate that nobody vouches for. It lets `sslmode=require` encrypt, and lasts as long as the process.
fn self_signed() -> anyhow::Result<Arc<ServerConfig>> {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
    let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let builder = ServerConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions()?;
    Ok(Arc::new(builder.with_no_client_auth().with_single_cert(vec![made.cert.der().clone()], key.into())?))
}

impl Listener {
    /// With the operator's certificate, every session must use TLS.
    pub fn new(certificate: Option<Arc<ServerConfig>>) -> anyhow::Result<Self> {
        let requires_tls = certificate.is_some();
        Ok(Self { tls: certificate.map_or_else(self_signed, Ok)?.into(), requires_tls })
    }

    /// Serves one connection. If there is no service, the client is told why.
    pub async fn serve(&self, databases: Result<Arc<Databases>>, client: TcpStream) -> Result<()> {
        let deadline = Instant::now() + LOGIN_TIMEOUT;
        let Greeted { mut client, opening } = self.greet(client, deadline).await?;
        answer(databases, &mut client, opening, deadline).await
    }

    /// Serves one connection by passing it on, unencrypted, to the host of a fleet that has its database.
    pub async fn forward(&self, hosts: &impl DatabaseHosts, client: TcpStream) -> Result<()> {
        let Greeted { mut client, opening } = self.greet(client, Instant::now() + LOGIN_TIMEOUT).await?;
        let startup = match opening {
            Ok(Opening::Startup(startup)) => startup,
            Ok(Opening::Cancel(key)) => return hosts.send_to_all(&encode_cancel(key)).await,
            Ok(_) => return refuse(&mut client, &asked_twice()).await,
            Err(error) => return refuse(&mut client, &error).await,
        };
        let mut host = match hosts.connect(startup.get("user")).await {
            Ok(host) => host,
            Err(error) => return refuse(&mut client, &error).await,
        };
        send(&mut host, &startup.encode()).await?;
        tokio::io::copy_bidirectional(&mut client, &mut host).await?;
        Ok(())
    }

    /// Agrees on encryption, and reads the first message after that.
    async fn greet(&self, mut client: TcpStream, deadline: Instant) -> Result<Greeted> {
        let mut opening = read_opening(&mut client, deadline).await;
        if opening == Ok(Opening::AsksForGssapi) {
            send(&mut client, b"N").await?;
            opening = read_opening(&mut client, deadline).await;
        }

        if opening == Ok(Opening::AsksForTls) {
            send(&mut client, b"S").await?;
            let mut client = timeout_at(deadline, self.tls.accept(client)).await.map_err(|_| timed_out())??;
            let opening = read_opening(&mut client, deadline).await;
            return Ok(Greeted { client: Box::new(client), opening });
        }
        if self.requires_tls && matches!(opening, Ok(Opening::Startup(_))) {
            opening = Err(Code::Forbidden.with("this host needs TLS: give sslmode=require"));
        }
        Ok(Greeted { client: Box::new(client), opening })
    }
}

/// Serves a client that a control plane has passed on.
pub async fn serve_forwarded(databases: Arc<Databases>, mut client: impl Stream) -> Result<()> {
    let deadline = Instant::now() + LOGIN_TIMEOUT;
    let opening = read_opening(&mut client, deadline).await;
    answer(Ok(databases), &mut client, opening, deadline).await
}

fn asked_twice() -> Error {
    Error::invalid("the client has asked for encryption twice")
}

async fn read_opening(client: &mut impl Stream, deadline: Instant) -> Result<Opening> {
    timeout_at(deadline, Opening::read(client)).await.map_err(|_| timed_out())?
}

async fn answer(
    databases: Result<Arc<Databases>>,
    client: &mut impl Stream,
    opening: Result<Opening>,
    deadline: Instant,
) -> Result<()> {
    let databases = match databases {
        Ok(databases) => databases,
        Err(error) => return refuse(client, &error).await,
    };
    let startup = match opening {
        Ok(Opening::Startup(startup)) => startup,
        Ok(Opening::Cancel(key)) => return cancel(&databases, key).await,
        Ok(_) => return refuse(client, &asked_twice()).await,
        Err(error) => return refuse(client, &error).await,
    };
    match timeout_at(deadline, log_in(&databases, client, &startup)).await.map_err(|_| timed_out()).flatten() {
        Ok(admission) => relay(&databases, client, startup, admission).await,
        Err(error) => refuse(client, &error).await,
    }
}

async fn log_in(databases: &Databases, client: &mut impl Stream, startup: &Startup) -> Result<Admission> {
    negotiate(client, startup).await?;
    let user = startup.get("user");
    let verifier = databases.login(user).await?.map_or_else(Verifier::of_nobody, |login| login.verifier);

    // The first reply has the mechanism's name and the length of the rest.
    let offer = format!("{MECHANISM}\0\0");
    let chosen = ask(client, Authentication::OfferSasl, &offer).await?;
    let first = chosen.strip_prefix(MECHANISM.as_bytes()).and_then(|rest| rest.strip_prefix(b"\0")?.get(4..));
    let first = first.ok_or_else(|| Error::invalid(format!("only {MECHANISM} is served")))?;

    let nonce = hex::encode(random_bytes::<18>());
    let exchange = Exchange::begin(verifier.clone(), &String::from_utf8_lossy(first), &nonce)?;
    let proof = ask(client, Authentication::ContinueSasl, &exchange.challenge).await?;
    let last = exchange.finish(&String::from_utf8_lossy(&proof))?.ok_or_else(|| wrong_password(user))?;

    let admission = databases.admit_owner(user, &verifier).await?;
    send(client, &Message::authentication(Authentication::FinishSasl, last.as_bytes()).encode()).await?;
    Ok(admission)
}

/// Sends a step of the authentication, and gives the client's reply.
async fn ask(client: &mut impl Stream, step: Authentication, data: &str) -> Result<Vec<u8>> {
    send(client, &Message::authentication(step, data.as_bytes()).encode()).await?;
    let reply = Message::read(client).await?;
    if reply.tag != message::PASSWORD {
        return Err(Error::invalid("the client has sent no password"));
    }
    Ok(reply.body)
}
