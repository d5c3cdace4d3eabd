//! Callbacks. One is in the ledger from its run's start, is armed by the commit that ends the run, and is sent until
//! it is taken. So it may come twice, with the same id.

use std::time::Duration;

use base64::Engine;
use base64::engine::DecodePaddingMode;
use base64::engine::general_purpose::{GeneralPurpose, GeneralPurposeConfig, STANDARD};
use futures_util::future::join_all;
use jiff::Timestamp;
use mayfly_ledger::vault::{Sealed, Vault};
use mayfly_ledger::{Connection, Json, Time, change, rows};
use mayfly_outbound::{Request, TIMEOUT};
use mayfly_tenancy::Caller;
use mayfly_types::{Callback, CallbackAttempt, Error, HttpCall, Result, Run, limits};
use ring::hmac;
use serde::{Deserialize, Serialize};

use crate::{Runs, records};

/// The pauses double from a second up to an hour, so these take about a day.
const MAX_ATTEMPTS: usize = 36;
const LONGEST_PAUSE_SECONDS: u64 = 3600;
const AT_ONCE: u32 = 64;

#[derive(Serialize, Deserialize)]
struct Letter {
    callback: Callback,
    body: String,
}

fn key_owner(run: &str) -> String {
    format!("{run}:callback")
}

pub fn register(db: &Connection, vault: &Vault, run: &str, callback: &Callback) -> mayfly_ledger::Result<()> {
    let sealed = vault.seal(db, &key_owner(run), &Letter { callback: callback.clone(), body: String::new() })?;
    change(db, "INSERT INTO callbacks (run, sealed) VALUES (?, ?)", (run, Json(sealed))).map(drop)
}

fn open(db: &Connection, vault: &Vault, run: &str) -> mayfly_ledger::Result<Option<Letter>> {
    let sealed =
        rows(db, "SELECT sealed FROM callbacks WHERE run = ? AND sealed NOT NULL", [run], |row| row.get(0))?.pop();
    sealed.map(|Json::<Sealed>(sealed)| vault.open(db, &key_owner(run), &sealed)).transpose()
}

pub fn arm(db: &Connection, vault: &Vault, run: &Run, now: Timestamp) -> mayfly_ledger::Result<()> {
    let Some(letter) = open(db, vault, &run.id)? else { return Ok(()) };
    let letter = Letter { body: serde_json::to_string(run).map_err(Error::internal)?, ..letter };
    let sealed = Json(vault.seal(db, &key_owner(&run.id), &letter)?);
    change(db, "UPDATE callbacks SET sealed = ?, next_at = ? WHERE run = ?", (sealed, Time(now), &run.id)).map(drop)
}

/// Its log stays.
pub fn close(db: &Connection, run: &str) -> mayfly_ledger::Result<()> {
    change(db, "UPDATE callbacks SET sealed = NULL, next_at = NULL WHERE run = ?", [run])?;
    Vault::destroy_key(db, &key_owner(run))
}

fn attempts(db: &Connection, run: &str) -> mayfly_ledger::Result<Vec<CallbackAttempt>> {
    let all = rows(db, "SELECT attempts FROM callbacks WHERE run = ?", [run], |row| row.get(0))?.pop();
    Ok(all.map(|Json(all)| all).unwrap_or_default())
}

/// A Standard Webhooks library takes a secret for base64, or for bytes if it is told to. There is a signature for each.
fn headers(secret: &str, id: &str, unix: i64, body: &str) -> [(&'static str, String); 4] {
    let sign = |key: &[u8], text: &str| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text.as_bytes());
    let lenient = GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent);
    let digits = secret
        .strip_prefix("whsec_")
        .unwrap_or(secret)
        .replace(|c: char| !c.is_ascii_alphanumeric() && !"+/".contains(c), "");
    // Anybody could sign with a key that has next to nothing left in it.
    let decoded = GeneralPurpose::new(&base64::alphabet::STANDARD, lenient).decode(&digits).ok();
    let keys = decoded.filter(|_| digits.len() * 2 >= secret.len()).into_iter().chain([secret.as_bytes().into()]);
    let signatures: Vec<_> =
        keys.map(|key| format!("v1,{}", STANDARD.encode(sign(&key, &format!("{id}.{unix}.{body}"))))).collect();
    [
        (
            "x-ephemeral-signature",
            format!("t={unix},v1={}", hex::encode(sign(secret.as_bytes(), &format!("{unix}.{body}")))),
        ),
        ("webhook-id", id.into()),
        ("webhook-timestamp", unix.to_string()),
        ("webhook-signature", signatures.join(" ")),
    ]
}

impl Runs {
    pub(crate) async fn check_callback(&self, Callback { url, secret }: &Callback) -> Result<()> {
        limits::filled("callback.secret", secret, limits::RESOURCE_NAME_BYTES)?;
        let within = |error: Error| error.code.with(format!("`callback`: {error}"));
        let request = Request::new(&HttpCall { url: url.clone(), ..HttpCall::default() }).map_err(within)?;
        self.host.outbound.check(&request).await.map_err(within)
    }

    /// Gives the status. The answer's body is never read.
    async fn post(&self, run: &str, Letter { callback, body }: Letter) -> anyhow::Result<u16> {
        let url = callback.url.parse()?;
        let request = self.host.outbound.client_for(&url).await?.post(url).header("content-type", "application/json");
        let headers = headers(&callback.secret, &format!("msg_{run}"), self.host.now().as_second(), &body);
        let request = headers.into_iter().fold(request, |request, (name, value)| request.header(name, value));
        Ok(request.body(body).send().await.map_err(reqwest::Error::without_url)?.status().as_u16())
    }

    async fn deliver(&self, run: String) -> Result<()> {
        let vault = self.host.vault.clone();
        let id = run.clone();
        let at = self.host.now();
        let Some(letter) = self.host.ledger.read(move |db| open(db, &vault, &id)).await? else { return Ok(()) };
        let (status, error) = match tokio::time::timeout(TIMEOUT, self.post(&run, letter)).await {
            Ok(Ok(status)) => (Some(status), None),
            Ok(Err(error)) => (None, Some(format!("{:.300}", error.root_cause().to_string()))),
            Err(_) => (None, Some(format!("no answer came within {TIMEOUT:?}"))),
        };
        let now = self.host.now();
        let record = move |db: &Connection| {
            let mut all = attempts(db, &run)?;
            let delivered = matches!(status, Some(200..300));
            let pause = Duration::from_secs((1 << all.len().min(20)).min(LONGEST_PAUSE_SECONDS));
            let next_at = (!delivered && status != Some(410) && all.len() + 1 < MAX_ATTEMPTS).then(|| now + pause);
            all.push(CallbackAttempt { at, delivered, status, error, next_at });
            change(
                db,
                "UPDATE callbacks SET attempts = ?, next_at = ? WHERE run = ?",
                (Json(all), next_at.map(Time), &run),
            )?;
            if next_at.is_none() { close(db, &run) } else { Ok(()) }
        };
        Ok(self.host.ledger.write_even_if_full("callback", record).await?)
    }

    pub(crate) async fn deliver_due(&self) -> Result<()> {
        let sql = "SELECT run FROM callbacks WHERE next_at <= ? ORDER BY next_at LIMIT ?";
        let now = self.host.now();
        let due: Vec<String> =
            self.host.ledger.read(move |db| rows(db, sql, (Time(now), AT_ONCE), |row| row.get(0))).await?;
        join_all(due.into_iter().map(|run| self.deliver(run)).collect::<Vec<_>>()).await.into_iter().collect()
    }

    /// Oldest first.
    pub async fn deliveries(&self, caller: &Caller, id: &str) -> Result<Vec<CallbackAttempt>> {
        let org = caller.org.id.clone();
        let id = id.to_owned();
        Ok(self.host.ledger.read(move |db| records::find(db, &org, &id).and_then(|_| attempts(db, &id))).await?)
    }
}
