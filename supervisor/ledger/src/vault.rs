//! Secrets, sealed before SQLite sees them.
//!
//! Each owner has a key of its own, wrapped by the master key. Deleting that one row makes all the owner's secrets
//! unreadable, wherever copies of them linger. A sealed value is a format byte, a nonce, and XChaCha20-Poly1305.

use chacha20poly1305::XChaCha20Poly1305;
use chacha20poly1305::aead::{Aead, KeyInit, Payload};
use mayfly_types::random_bytes;
use rusqlite::Connection;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Error, Result, change, rows};

const FORMAT: u8 = 1;

/// In hexadecimal.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Sealed(String);

#[derive(Clone)]
pub struct Vault {
    master: [u8; 32],
}

fn seal(key: [u8; 32], owner: &str, plain: &[u8]) -> Result<Vec<u8>> {
    let nonce: [u8; 24] = random_bytes();
    let sealed =
        XChaCha20Poly1305::new(&key.into()).encrypt(&nonce.into(), Payload { msg: plain, aad: owner.as_bytes() });
    Ok([&[FORMAT][..], &nonce, &sealed.map_err(Error::failed)?].concat())
}

fn open(key: [u8; 32], owner: &str, sealed: &[u8]) -> Result<Vec<u8>> {
    let opened = sealed.strip_prefix(&[FORMAT]).and_then(<[u8]>::split_first_chunk::<24>).and_then(|(nonce, msg)| {
        XChaCha20Poly1305::new(&key.into()).decrypt(&(*nonce).into(), Payload { msg, aad: owner.as_bytes() }).ok()
    });
    opened.ok_or_else(|| {
        Error::failed("a secret cannot be opened: it is damaged, or was sealed under another master key")
    })
}

impl Sealed {
    /// What is damaged has none, and cannot be opened.
    fn bytes(&self) -> Vec<u8> {
        hex::decode(&self.0).unwrap_or_default()
    }
}

impl Vault {
    pub fn new(master: [u8; 32]) -> Self {
        Self { master }
    }

    /// For the operator to keep apart from the backups.
    pub fn master_key(&self) -> String {
        hex::encode(self.master)
    }

    /// Whether there are secrets that only the present master key opens.
    pub fn is_in_use(db: &Connection) -> Result<bool> {
        Ok(!rows(db, "SELECT 1 FROM owner_keys LIMIT 1", [], |_| Ok(()))?.is_empty())
    }

    /// Fails if this is not the master key that the ledger's secrets were sealed under.
    pub fn verify(&self, db: &Connection) -> Result<()> {
        let owners: Vec<String> = rows(db, "SELECT owner FROM owner_keys LIMIT 1", [], |row| row.get(0))?;
        owners.iter().try_for_each(|owner| self.key(db, owner).map(drop))
    }

    fn key(&self, db: &Connection, owner: &str) -> Result<Option<[u8; 32]>> {
        let wrapped =
            rows(db, "SELECT wrapped FROM owner_keys WHERE owner = ?", [owner], |row| row.get(0).map(Sealed))?;
        let unwrap = |wrapped: &Sealed| {
            open(self.master, owner, &wrapped.bytes())?.try_into().map_err(|_| Error::failed("a key is damaged"))
        };
        wrapped.first().map(unwrap).transpose()
    }

    pub fn seal(&self, db: &Connection, owner: &str, value: &impl Serialize) -> Result<Sealed> {
        Ok(Sealed(hex::encode(self.seal_bytes(db, owner, &serde_json::to_vec(value).map_err(Error::failed)?)?)))
    }

    pub fn seal_bytes(&self, db: &Connection, owner: &str, plain: &[u8]) -> Result<Vec<u8>> {
        let key = match self.key(db, owner)? {
            Some(key) => key,
            None => {
                let key = random_bytes();
                change(
                    db,
                    "INSERT INTO owner_keys VALUES (?, ?)",
                    (owner, hex::encode(seal(self.master, owner, &key)?)),
                )?;
                key
            }
        };
        seal(key, owner, plain)
    }

    pub fn open<T: DeserializeOwned>(&self, db: &Connection, owner: &str, sealed: &Sealed) -> Result<T> {
        let plain = self.open_bytes(db, owner, &sealed.bytes())?;
        serde_json::from_slice(&plain).map_err(|_| Error::failed("a secret has an unknown shape"))
    }

    pub fn open_bytes(&self, db: &Connection, owner: &str, sealed: &[u8]) -> Result<Vec<u8>> {
        open(self.key(db, owner)?.ok_or_else(|| Error::failed("a secret's key has been destroyed"))?, owner, sealed)
    }

    pub fn destroy_key(db: &Connection, owner: &str) -> Result<()> {
        change(db, "DELETE FROM owner_keys WHERE owner = ?", [owner]).map(drop)
    }

    /// A key for one purpose, which no fingerprint equals.
    pub fn derive(&self, purpose: &str) -> [u8; 32] {
        Sha256::new().chain_update(b"derived ").chain_update(self.master).chain_update(purpose).finalize().into()
    }

    /// A digest against which nobody without the master key can test guesses. It is only ever compared for equality.
    pub fn fingerprint(&self, bytes: &[u8]) -> [u8; 32] {
        Sha256::new().chain_update(self.master).chain_update(Sha256::digest(bytes)).finalize().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_opens_only_for_its_owner_under_its_master_key_until_destroyed() {
        let mut db = Connection::open_in_memory().unwrap();
        crate::schema::migrate(&mut db).unwrap();
        let vault = Vault::new([1; 32]);
        let stranger = Vault::new([2; 32]);
        let [mine, theirs] = ["me", "them"].map(|owner| vault.seal(&db, owner, &"hunter2").unwrap());
        assert_eq!(vault.open::<String>(&db, "me", &mine).unwrap(), "hunter2");
        assert!(!mine.0.contains(&hex::encode("hunter2")));
        assert!(vault.open::<String>(&db, "them", &mine).is_err());
        assert!(vault.verify(&db).is_ok() && stranger.verify(&db).is_err());

        Vault::destroy_key(&db, "me").unwrap();
        assert!(vault.open::<String>(&db, "me", &mine).is_err());
        assert!(vault.open::<String>(&db, "them", &theirs).is_ok());
    }
}
