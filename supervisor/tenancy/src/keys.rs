//! API keys. Each is 192 random bits, so one round of SHA-256 is all that storing it needs.

use jiff::Timestamp;
use mayfly_ledger::{Ledger, Time, change, rows};
use mayfly_types::{Code, KeyId, OrgId, Result, random_bytes};
use sha2::{Digest, Sha256};

/// Who made a request.
#[derive(Debug, Clone, PartialEq)]
pub struct Caller {
    pub org: OrgId,
    pub org_name: String,
    pub key: KeyId,
}

pub struct Keys {
    ledger: Ledger,
}

fn hash(secret: &str) -> [u8; 32] {
    Sha256::digest(secret).into()
}

impl Keys {
    pub fn new(ledger: Ledger) -> Self {
        Self { ledger }
    }

    /// Makes the first organization and its key, unless there is one. `deliver` stores the secret for the operator
    /// before it is recorded, so that no crash leaves a supervisor whose key nobody has.
    pub async fn bootstrap(&self, now: Timestamp, deliver: impl FnOnce(&str) -> Result<()>) -> Result<()> {
        if !self.ledger.read(|db| rows(db, "SELECT 1 FROM orgs LIMIT 1", [], |_| Ok(()))).await?.is_empty() {
            return Ok(());
        }
        let secret = format!("mf_{}", hex::encode(random_bytes::<24>()));
        deliver(&secret)?;
        let (org, key) = (OrgId::generate(), KeyId::generate());
        let record = move |db: &mayfly_ledger::Connection| {
            change(db, "INSERT INTO orgs VALUES (?, 'default', ?)", (org.as_str(), Time(now)))?;
            change(
                db,
                "INSERT INTO keys VALUES (?, ?, 'admin', ?, ?)",
                (key.as_str(), org.as_str(), hash(&secret), Time(now)),
            )
        };
        Ok(self.ledger.write("key", record).await.map(drop)?)
    }

    pub async fn authenticate(&self, secret: &str) -> Result<Caller> {
        let sql = "SELECT orgs.id, orgs.name, keys.id FROM keys JOIN orgs ON orgs.id = keys.org WHERE hash = ?";
        let hash = hash(secret);
        let caller = |row: &rusqlite::Row<'_>| {
            Ok(Caller {
                org: row.get::<_, String>(0)?.into(),
                org_name: row.get(1)?,
                key: row.get::<_, String>(2)?.into(),
            })
        };
        let found = self.ledger.read(move |db| rows(db, sql, [hash], caller)).await?.pop();
        found.ok_or_else(|| Code::Unauthorized.with("the API key is not one of this supervisor's"))
    }
}
