//! The rules of an OAuth grant: which code or refresh token earns new tokens, and which ends the grant.
//!
//! A code or a refresh token is replaced as it is used. If the last one comes back later, somebody has a copy of it.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jiff::Timestamp;
use mayfly_types::{KeyId, new_secret};
use sha2::{Digest, Sha256};

/// How long an access token is valid.
pub const ACCESS_LIFE: Duration = Duration::from_secs(3600);
/// How long a refresh token may be used again, by a client whose windows refresh together or whose reply was lost.
const REPEAT_GRACE: Duration = Duration::from_secs(30);
const TOKENS_PER_GRANT: usize = 8;

/// What a client shows to get tokens.
pub enum Proof {
    Code { code: String, verifier: String, redirect_uri: Option<String> },
    Refresh(String),
}

pub struct Tokens {
    pub access: String,
    pub refresh: String,
}

/// A key's permission for one client to act with it. It holds its secrets only as digests.
#[derive(Debug, Clone, PartialEq)]
pub struct Grant {
    pub id: String,
    pub key: KeyId,
    /// The digest of the client's id.
    pub client: String,
    /// The code, and after that the refresh tokens. There are several if a client has asked twice at once.
    pub unused: Vec<String>,
    /// The code or refresh token that was used last, and until when it may be repeated.
    pub last_used: Option<TimedDigest>,
    /// This is there until the code has been used.
    pub challenge: Option<Challenge>,
    /// The access tokens, newest first.
    pub access: Vec<TimedDigest>,
}

/// The digest of a secret that is accepted until some time.
#[derive(Debug, Clone, PartialEq)]
pub struct TimedDigest {
    pub digest: String,
    pub until: Timestamp,
}

/// What a client must match to use its code.
#[derive(Debug, Clone, PartialEq)]
pub struct Challenge {
    /// The digest of the PKCE verifier.
    pub verifier_digest: String,
    /// Where the code was sent.
    pub redirect_uri: String,
}

/// What comes of showing a proof.
pub enum Exchange {
    /// The grant has changed, and must be saved.
    Issued(Tokens),
    /// The proof is not of this grant, which stays as it was.
    Unknown,
    /// The secret is this grant's but was misused, so the grant must end.
    Compromised,
}

pub fn digest(text: &str) -> String {
    URL_SAFE_NO_PAD.encode(Sha256::digest(text))
}

/// Makes a code or a token, which begins with the id of its grant.
pub fn new_token(grant_id: &str) -> String {
    format!("{grant_id}.{}", new_secret())
}

pub fn grant_id_of(token: &str) -> &str {
    token.split('.').next().unwrap_or_default()
}

impl Proof {
    /// Gives the code or the refresh token.
    pub fn secret(&self) -> &str {
        match self {
            Self::Code { code, .. } => code,
            Self::Refresh(token) => token,
        }
    }
}

impl Grant {
    pub fn new(id: String, key: KeyId, client_id: &str, code: &str, challenge: Challenge) -> Self {
        Self {
            id,
            key,
            client: digest(client_id),
            unused: vec![digest(code)],
            last_used: None,
            challenge: Some(challenge),
            access: Vec::new(),
        }
    }

    pub fn accepts(&self, access_token: &str, now: Timestamp) -> bool {
        let shown = digest(access_token);
        self.access.iter().any(|known| known.digest == shown && known.until > now)
    }

    pub fn exchange(&mut self, client_id: &str, proof: &Proof, now: Timestamp) -> Exchange {
        let shown = digest(proof.secret());
        let repeated = self.last_used.as_ref().filter(|used| used.digest == shown);
        let is_repeat = repeated.is_some();
        let is_late_repeat = repeated.is_some_and(|used| used.until <= now);
        let is_known = is_repeat || self.unused.contains(&shown);
        if self.client != digest(client_id) || !is_known {
            return Exchange::Unknown;
        }
        if is_late_repeat || !self.is_met_by(proof) {
            return Exchange::Compromised;
        }
        if !is_repeat {
            self.use_up(shown, now);
        }
        Exchange::Issued(self.issue(now))
    }

    fn is_met_by(&self, proof: &Proof) -> bool {
        match (proof, &self.challenge) {
            (Proof::Code { verifier, redirect_uri, .. }, Some(challenge)) => {
                let is_same_place = redirect_uri.as_ref().is_none_or(|uri| *uri == challenge.redirect_uri);
                digest(verifier) == challenge.verifier_digest && is_same_place
            }
            (Proof::Refresh(_), None) => true,
            _ => false,
        }
    }

    /// A code can never be repeated. A refresh token can, for a moment.
    fn use_up(&mut self, digest: String, now: Timestamp) {
        let grace = if self.challenge.is_some() { Duration::ZERO } else { REPEAT_GRACE };
        self.challenge = None;
        self.unused.clear();
        self.last_used = Some(TimedDigest { digest, until: now + grace });
    }

    fn issue(&mut self, now: Timestamp) -> Tokens {
        let tokens = Tokens { access: new_token(&self.id), refresh: new_token(&self.id) };
        self.unused.insert(0, digest(&tokens.refresh));
        self.unused.truncate(TOKENS_PER_GRANT);
        self.access.insert(0, TimedDigest { digest: digest(&tokens.access), until: now + ACCESS_LIFE });
        self.access.truncate(TOKENS_PER_GRANT);
        tokens
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Timestamp = Timestamp::UNIX_EPOCH;

    fn grant() -> Grant {
        let challenge = Challenge { verifier_digest: digest("verifier"), redirect_uri: "app:/back".into() };
        Grant::new("oauth1".into(), KeyId::generate(), "client", "oauth1.code", challenge)
    }

    fn code(verifier: &str, redirect_uri: Option<&str>) -> Proof {
        Proof::Code {
            code: "oauth1.code".into(),
            verifier: verifier.into(),
            redirect_uri: redirect_uri.map(Into::into),
        }
    }

    #[track_caller]
    fn issued(exchange: Exchange) -> Tokens {
        let Exchange::Issued(tokens) = exchange else { panic!("no tokens were issued") };
        tokens
    }

    #[test]
    fn a_code_is_good_once_and_its_access_token_for_an_hour() {
        let mut grant = grant();
        let tokens = issued(grant.exchange("client", &code("verifier", Some("app:/back")), NOW));
        assert_eq!(grant_id_of(&tokens.access), "oauth1");
        assert!(grant.accepts(&tokens.access, NOW));
        assert!(!grant.accepts(&tokens.access, NOW + ACCESS_LIFE));
        assert!(!grant.accepts(&tokens.refresh, NOW));
        assert!(matches!(grant.exchange("client", &code("verifier", None), NOW), Exchange::Compromised));
    }

    #[test]
    fn a_misused_code_ends_the_grant_but_another_client_changes_nothing() {
        let misuses = [code("wrong", None), code("verifier", Some("app:/other")), Proof::Refresh("oauth1.code".into())];
        for proof in misuses {
            assert!(matches!(grant().exchange("client", &proof, NOW), Exchange::Compromised));
        }
        let mut grant = grant();
        let before = grant.clone();
        assert!(matches!(grant.exchange("other", &code("verifier", None), NOW), Exchange::Unknown));
        assert!(matches!(grant.exchange("client", &Proof::Refresh("oauth1.x".into()), NOW), Exchange::Unknown));
        assert_eq!(grant, before);
    }

    #[test]
    fn a_refresh_token_may_be_repeated_only_for_a_moment() {
        let mut grant = grant();
        let refresh = Proof::Refresh(issued(grant.exchange("client", &code("verifier", None), NOW)).refresh);
        let first = issued(grant.exchange("client", &refresh, NOW));
        let second = issued(grant.exchange("client", &refresh, NOW + REPEAT_GRACE / 2));
        assert!(grant.accepts(&first.access, NOW));
        assert!(grant.accepts(&second.access, NOW));
        assert!(matches!(grant.exchange("client", &refresh, NOW + REPEAT_GRACE), Exchange::Compromised));
    }
}
