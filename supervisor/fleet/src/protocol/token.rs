//! The token with which a host joins. It has the fleet's authority in it, so the host trusts no other server.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use mayfly_types::{Error, Result};

const PREFIX: &str = "mfj_";

#[derive(Debug, PartialEq)]
pub struct Token {
    pub secret: String,
    /// The certificate that signs those of the control planes, in DER.
    pub authority: Vec<u8>,
}

impl Token {
    pub fn encode(&self) -> String {
        format!("{PREFIX}{}.{}", self.secret, BASE64_URL_SAFE_NO_PAD.encode(&self.authority))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let damaged = || Error::invalid("`join_token` is not a whole token from `mayfly fleet token`");
        let rest = text.trim().strip_prefix(PREFIX).ok_or_else(damaged)?;
        let (secret, authority) = rest.split_once('.').ok_or_else(damaged)?;
        let authority = BASE64_URL_SAFE_NO_PAD.decode(authority).map_err(|_| damaged())?;
        Ok(Self { secret: secret.into(), authority })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_token_is_read_back_and_a_refusal_never_quotes_it(secret in "[0-9a-f]{48}", authority: Vec<u8>) {
            let token = Token { secret: secret.clone(), authority };
            prop_assert_eq!(&Token::parse(&format!(" {}\n", token.encode())).unwrap(), &token);
            let refusal = Token::parse(&format!("{}!", token.encode())).unwrap_err();
            prop_assert!(!refusal.error.contains(&secret));
        }
    }
}
