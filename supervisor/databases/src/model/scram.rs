//! The server's side of SCRAM-SHA-256 (RFC 5802 and RFC 7677), without channel binding.

use std::num::NonZeroU32;

use base64::prelude::{BASE64_STANDARD, Engine};
use mayfly_types::{Error, Result, random_bytes};
use ring::{digest, hmac, pbkdf2};
use serde::{Deserialize, Serialize};

pub const MECHANISM: &str = "SCRAM-SHA-256";
const ITERATIONS: NonZeroU32 = NonZeroU32::new(4096).expect("it is not zero");

type Key = [u8; digest::SHA256_OUTPUT_LEN];

/// What checks a password's proof, and proves the server in return.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Verifier {
    salt: [u8; 16],
    stored_key: Key,
    server_key: Key,
}

fn key_of(bytes: &[u8]) -> Key {
    std::array::from_fn(|index| bytes[index])
}

fn sign(key: &[u8], message: &str) -> Key {
    key_of(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), message.as_bytes()).as_ref())
}

fn hash(bytes: &[u8]) -> Key {
    key_of(digest::digest(&digest::SHA256, bytes).as_ref())
}

impl Verifier {
    pub fn new(password: &str, salt: [u8; 16]) -> Self {
        let mut salted = Key::default();
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ITERATIONS, &salt, password.as_bytes(), &mut salted);
        Self { salt, stored_key: hash(&sign(&salted, "Client Key")), server_key: sign(&salted, "Server Key") }
    }

    /// Makes one that no password satisfies, so that an unknown user is refused as a wrong password is.
    pub fn of_nobody() -> Self {
        Self { salt: random_bytes(), stored_key: random_bytes(), server_key: random_bytes() }
    }
}

fn malformed() -> Error {
    Error::invalid("the client's SCRAM message is malformed")
}

/// An exchange in which the client has sent its first message.
pub struct Exchange {
    verifier: Verifier,
    /// What the client has said about channel binding. It must say the same again.
    header: String,
    nonce: String,
    client_first: String,
    /// The server's reply.
    pub challenge: String,
}

impl Exchange {
    pub fn begin(verifier: Verifier, message: &str, server_nonce: &str) -> Result<Self> {
        let header = ["n,,", "y,,"].into_iter().find(|header| message.starts_with(header)).ok_or_else(malformed)?;
        let client_first = &message[header.len()..];
        let client_nonce = client_first.split(',').nth(1).and_then(|field| field.strip_prefix("r="));
        let nonce = format!("{}{server_nonce}", client_nonce.ok_or_else(malformed)?);
        let challenge = format!("r={nonce},s={},i={ITERATIONS}", BASE64_STANDARD.encode(verifier.salt));
        Ok(Self { verifier, header: header.into(), nonce, client_first: client_first.into(), challenge })
    }

    /// Gives the server's last message, or `None` if the client does not know the password.
    pub fn finish(self, message: &str) -> Result<Option<String>> {
        let (unproved, proof) = message.rsplit_once(",p=").ok_or_else(malformed)?;
        let proof = BASE64_STANDARD.decode(proof).map_err(|_| malformed())?;
        let proof = Key::try_from(proof).map_err(|_| malformed())?;
        let expected = [format!("c={}", BASE64_STANDARD.encode(&self.header)), format!("r={}", self.nonce)];
        if !unproved.split(',').take(2).eq(expected.iter().map(String::as_str)) {
            return Err(malformed());
        }

        let transcript = format!("{},{},{unproved}", self.client_first, self.challenge);
        let signature = sign(&self.verifier.stored_key, &transcript);
        let client_key: Key = std::array::from_fn(|index| proof[index] ^ signature[index]);
        // These are hashes, so the time that the comparison takes says nothing of the key.
        if hash(&client_key) != self.verifier.stored_key {
            return Ok(None);
        }
        Ok(Some(format!("v={}", BASE64_STANDARD.encode(sign(&self.verifier.server_key, &transcript)))))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    // The example of RFC 7677, section 3.
    const CLIENT_FIRST: &str = "n,,n=user,r=rOprNGfwEbeRWgbNEkqO";
    const SERVER_NONCE: &str = "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
    const CLIENT_FINAL: &str =
        "c=biws,r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=";

    fn exchange(password: &str, server_nonce: &str) -> Exchange {
        let salt = BASE64_STANDARD.decode("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap().try_into().unwrap();
        Exchange::begin(Verifier::new(password, salt), CLIENT_FIRST, server_nonce).unwrap()
    }

    #[test]
    fn the_standards_example_passes_with_its_password_and_its_nonce_alone() {
        let last = exchange("pencil", SERVER_NONCE).finish(CLIENT_FINAL).unwrap();
        assert_eq!(last.as_deref(), Some("v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4="));
        assert_eq!(exchange("pen", SERVER_NONCE).finish(CLIENT_FINAL), Ok(None));
        assert!(exchange("pencil", "another").finish(CLIENT_FINAL).is_err());
    }

    proptest! {
        #[test]
        fn no_message_passes_without_the_password(first in "(n,,n=,r=)?\\PC{0,20}", last in "(c=biws,r=)?\\PC{0,60}") {
            let outcome = Exchange::begin(Verifier::of_nobody(), &first, "x").and_then(|exchange| exchange.finish(&last));
            prop_assert!(!matches!(outcome, Ok(Some(_))));
        }
    }
}
