//! Hosts that join a fleet and keep their leases as real ones do, over mutual TLS. They run nothing, and have no listener.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use mayfly_qemu_tests::{Fleet, JOIN_PORT};
use mayfly_types::InstanceId;
use reqwest::{Certificate, Client, ClientBuilder, Identity};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, KeyPair};
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

/// A real host makes eight exchanges in a lease of 15 seconds.
pub const HEARTBEAT: Duration = Duration::from_millis(1875);
const CONTROL_NAME: &str = "control.mayfly.internal";
const FLOOD_TIME: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Traffic {
    /// Whether each host makes its next exchange as soon as it has a reply.
    is_flooding: AtomicBool,
    is_silent: AtomicBool,
    exchanges: AtomicU64,
}

pub struct SimulatedHosts {
    runtime: Runtime,
    secret: String,
    authority: Certificate,
    /// What each host reports of itself, which is what the fleet's real host has.
    report: Value,
    traffic: Arc<Traffic>,
    heartbeats: Vec<JoinHandle<Result<()>>>,
}

fn pem(label: &str, der: &[u8]) -> String {
    format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", BASE64_STANDARD.encode(der))
}

async fn call(client: &Client, name: &str, body: &Value) -> Result<Value> {
    let response = client.post(format!("https://{CONTROL_NAME}:{JOIN_PORT}/fleet/1/{name}")).json(body).send().await?;
    Ok(response.error_for_status()?.json().await?)
}

async fn keep_lease(client: Client, report: Value, traffic: Arc<Traffic>, delay: Duration) -> Result<()> {
    tokio::time::sleep(delay).await;
    let claims = json!({"next": 0, "held": [], "adopted": []});
    let mut exchange =
        json!({"session": 0, "report": report, "entries": [], "claims": claims, "done": [], "definitions": 0});
    for sequence in 1.. {
        while traffic.is_silent.load(Ordering::Relaxed) {
            tokio::time::sleep(HEARTBEAT).await;
        }
        exchange["sequence"] = json!(sequence);
        exchange["definitions"] = call(&client, "exchange", &exchange).await?["definitions"]["version"].take();
        traffic.exchanges.fetch_add(1, Ordering::Relaxed);
        if !traffic.is_flooding.load(Ordering::Relaxed) {
            tokio::time::sleep(HEARTBEAT).await;
        }
    }
    Ok(())
}

impl SimulatedHosts {
    pub fn new(fleet: &Fleet) -> Result<Self> {
        let made = fleet.api().post("/v1/join-tokens", json!({})).expect(200);
        let token = made["token"].as_str().and_then(|token| token.strip_prefix("mfj_")?.split_once('.'));
        let (secret, authority) = token.context("the token is malformed")?;
        let mut report: Value = serde_json::from_str(&fleet.centre.sql("SELECT report FROM hosts"))?;
        report["address"] = json!("127.0.0.1:9");
        Ok(Self {
            runtime: tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?,
            secret: secret.into(),
            authority: Certificate::from_der(&BASE64_URL_SAFE_NO_PAD.decode(authority)?)?,
            report,
            traffic: Arc::default(),
            heartbeats: Vec::new(),
        })
    }

    fn client(&self) -> ClientBuilder {
        let balancer = SocketAddr::from((Ipv4Addr::LOCALHOST, JOIN_PORT));
        Client::builder().no_proxy().tls_certs_only([self.authority.clone()]).resolve(CONTROL_NAME, balancer)
    }

    /// Joins the fleet with a new key, and gives the client that has its certificate.
    async fn join(&self, name: String) -> Result<Client> {
        let random = SystemRandom::new();
        let algorithm = &ECDSA_P256_SHA256_ASN1_SIGNING;
        let stored = EcdsaKeyPair::generate_pkcs8(algorithm, &random).ok().context("cannot make a key")?;
        let key = EcdsaKeyPair::from_pkcs8(algorithm, stored.as_ref(), &random).ok().context("cannot read the key")?;
        let request = json!({
            "secret": self.secret, "instance": InstanceId::generate(), "name": name, "public_key": key.public_key().as_ref(),
        });
        let mut joined = call(&self.client().build()?, "join", &request).await?;

        let certificate: Vec<u8> = serde_json::from_value(joined["enrolment"]["certificate"].take())?;
        let identity = pem("PRIVATE KEY", stored.as_ref()) + &pem("CERTIFICATE", &certificate);
        Ok(self.client().identity(Identity::from_pem(identity.as_bytes())?).build()?)
    }

    /// Adds hosts, whose heartbeats are spread evenly, and waits until each has its lease.
    pub fn grow_to(&mut self, count: usize) -> Result<()> {
        for number in self.heartbeats.len()..count {
            let client = self.runtime.block_on(self.join(format!("simulated-{number}")))?;
            let delay = HEARTBEAT.mul_f64(number as f64 / count as f64);
            self.heartbeats.push(self.runtime.spawn(keep_lease(
                client,
                self.report.clone(),
                self.traffic.clone(),
                delay,
            )));
        }
        std::thread::sleep(2 * HEARTBEAT);
        self.require_all_in_touch()
    }

    /// Stops the heartbeats, or starts them again. The leases must outlast the silence.
    pub fn set_silent(&self, is_silent: bool) {
        self.traffic.is_silent.store(is_silent, Ordering::Relaxed);
        std::thread::sleep(HEARTBEAT);
    }

    fn require_all_in_touch(&mut self) -> Result<()> {
        let Some(ended) = self.heartbeats.iter_mut().find(|task| task.is_finished()) else { return Ok(()) };
        self.runtime.block_on(ended)?.context("a simulated host has lost touch")?;
        bail!("a simulated host has stopped")
    }

    /// Gives how many exchanges a second the fleet takes when no host pauses between them.
    pub fn greatest_rate(&mut self) -> Result<f64> {
        self.traffic.is_flooding.store(true, Ordering::Relaxed);
        std::thread::sleep(HEARTBEAT);
        let before = self.traffic.exchanges.load(Ordering::Relaxed);
        let began = Instant::now();
        std::thread::sleep(FLOOD_TIME);
        let made = self.traffic.exchanges.load(Ordering::Relaxed) - before;
        self.require_all_in_touch()?;
        Ok(made as f64 / began.elapsed().as_secs_f64())
    }
}
