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

use crate::db::owner_keys;
use crate::error::{Error, Result};

const FORMAT: u8 = 1;
const NONCE_BYTES: usize = 24;

type Key = [u8; 32];

/// A sealed value, in hexadecimal.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Sealed(String);

#[derive(Clone)]
pub struct Vault {
    master: Key,
    /// What derived keys and fingerprints come from. All hosts of a fleet have the same.
    signing: Key,
}

fn unreadable() -> Error {
    Error::failed("a secret cannot be opened: it is damaged, or was sealed under another master key")
}

fn encrypt(key: Key, owner: &str, plain: &[u8]) -> Result<Vec<u8>> {
    let nonce: [u8; NONCE_BYTES] = random_bytes();
    let cipher = XChaCha20Poly1305::new(&key.into());
    let payload = Payload { msg: plain, aad: owner.as_bytes() };
    let ciphertext = cipher.encrypt(&nonce.into(), payload).map_err(Error::failed)?;
    Ok([&[FORMAT][..], &nonce, &ciphertext].concat())
}

fn decrypt(key: Key, owner: &str, sealed: &[u8]) -> Result<Vec<u8>> {
    let rest = sealed.strip_prefix(&[FORMAT]).ok_or_else(unreadable)?;
    let (nonce, ciphertext) = rest.split_first_chunk::<NONCE_BYTES>().ok_or_else(unreadable)?;
    let cipher = XChaCha20Poly1305::new(&key.into());
    let payload = Payload { msg: ciphertext, aad: owner.as_bytes() };
    cipher.decrypt(&(*nonce).into(), payload).map_err(|_| unreadable())
}

impl Sealed {
    /// Text that is not hexadecimal gives no bytes, which then fail to open like any other damage.
    fn bytes(&self) -> Vec<u8> {
        hex::decode(&self.0).unwrap_or_default()
    }
}

impl Vault {
    pub fn new(master: [u8; 32]) -> Self {
        Self { master, signing: master }
    }

    /// Gives a vault that signs with a fleet's key, and seals as before.
    pub fn signing_with(self, signing: [u8; 32]) -> Self {
        Self { signing, ..self }
    }

    /// Encrypts under the master key itself, for what is kept outside the ledger. It opens only with the same `place`.
    pub fn wrap(&self, place: &str, plain: &[u8]) -> Result<Vec<u8>> {
        encrypt(self.master, place, plain)
    }

    pub fn unwrap_at(&self, place: &str, wrapped: &[u8]) -> Result<Vec<u8>> {
        decrypt(self.master, place, wrapped)
    }

    /// Gives an owner's key, with which another host can open the owner's secrets.
    pub fn export_key(&self, db: &Connection, owner: &str) -> Result<Option<[u8; 32]>> {
        self.find_key(db, owner)
    }

    /// Replaces an owner's key with one that another host has exported.
    pub fn import_key(&self, db: &Connection, owner: &str, key: [u8; 32]) -> Result<()> {
        owner_keys::delete(db, owner)?;
        owner_keys::insert(db, owner, &hex::encode(encrypt(self.master, owner, &key)?))
    }

    /// Gives the master key in hexadecimal, for the operator to keep apart from the backups.
    pub fn master_key(&self) -> String {
        hex::encode(self.master)
    }

    /// Whether there are secrets that only the present master key opens.
    pub fn is_in_use(db: &Connection) -> Result<bool> {
        Ok(owner_keys::any_owner(db)?.is_some())
    }

    /// Fails if this is not the master key that the ledger's secrets were sealed under.
    pub fn verify(&self, db: &Connection) -> Result<()> {
        if let Some(owner) = owner_keys::any_owner(db)? {
            self.find_key(db, &owner)?;
        }
        Ok(())
    }

    fn find_key(&self, db: &Connection, owner: &str) -> Result<Option<Key>> {
        let Some(wrapped) = owner_keys::find(db, owner)? else { return Ok(None) };
        let bytes = decrypt(self.master, owner, &Sealed(wrapped).bytes())?;
        let key = bytes.try_into().map_err(|_| Error::failed("a key is damaged"))?;
        Ok(Some(key))
    }

    fn create_key(&self, db: &Connection, owner: &str) -> Result<Key> {
        let key = random_bytes();
        self.import_key(db, owner, key)?;
        Ok(key)
    }

    /// Seals a value as JSON.
    pub fn seal(&self, db: &Connection, owner: &str, value: &impl Serialize) -> Result<Sealed> {
        let plain = serde_json::to_vec(value).map_err(Error::failed)?;
        let sealed = self.seal_bytes(db, owner, &plain)?;
        Ok(Sealed(hex::encode(sealed)))
    }

    /// Seals bytes under the owner's key, which is made if the owner has none yet.
    pub fn seal_bytes(&self, db: &Connection, owner: &str, plain: &[u8]) -> Result<Vec<u8>> {
        let key = match self.find_key(db, owner)? {
            Some(key) => key,
            None => self.create_key(db, owner)?,
        };
        encrypt(key, owner, plain)
    }

    pub fn open<T: DeserializeOwned>(&self, db: &Connection, owner: &str, sealed: &Sealed) -> Result<T> {
        let plain = self.open_bytes(db, owner, &sealed.bytes())?;
        // The parser's own message could quote the secret.
        serde_json::from_slice(&plain).map_err(|_| Error::failed("a secret has an unknown shape"))
    }

    pub fn open_bytes(&self, db: &Connection, owner: &str, sealed: &[u8]) -> Result<Vec<u8>> {
        let key = self.find_key(db, owner)?.ok_or_else(|| Error::failed("a secret's key has been destroyed"))?;
        decrypt(key, owner, sealed)
    }

    pub fn has_key(db: &Connection, owner: &str) -> Result<bool> {
        Ok(owner_keys::find(db, owner)?.is_some())
    }

    /// Makes all of an owner's secrets unreadable for good.
    pub fn destroy_key(db: &Connection, owner: &str) -> Result<()> {
        owner_keys::delete(db, owner)
    }

    /// Derives a key for one purpose. No fingerprint equals such a key.
    pub fn derive(&self, purpose: &str) -> [u8; 32] {
        Sha256::new().chain_update(b"derived ").chain_update(self.signing).chain_update(purpose).finalize().into()
    }

    /// A digest against which nobody without the master key can test guesses. It is only ever compared for equality.
    pub fn fingerprint(&self, bytes: &[u8]) -> [u8; 32] {
        Sha256::new().chain_update(self.signing).chain_update(Sha256::digest(bytes)).finalize().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_opens_only_for_its_owner_under_its_master_key_until_destroyed() {
        let mut db = Connection::open_in_memory().unwrap();
        crate::db::schema::migrate(&mut db).unwrap();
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
