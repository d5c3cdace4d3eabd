//! The first packet of a connection, which has no tag.

use std::collections::BTreeMap;

use bytes::BufMut;
use mayfly_types::{Error, Result};
use tokio::io::AsyncRead;

use crate::wire::message::{Message, put_text, read_body, with_length};

const VERSION_3_0: u32 = 3 << 16;
const CANCEL: u32 = 80_877_102;
const TLS: u32 = 80_877_103;
const GSSAPI: u32 = 80_877_104;
/// The start of the name of a parameter that asks for an extension of the protocol.
const EXTENSION_PREFIX: &str = "_pq_.";

/// A session's process id, followed by the secret that lets its queries be cancelled.
pub type CancelKey = [u8; 8];

#[derive(Debug, Clone, PartialEq)]
pub enum Opening {
    AsksForTls,
    AsksForGssapi,
    Cancel(CancelKey),
    Startup(Startup),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Startup {
    version: u32,
    parameters: BTreeMap<String, String>,
}

impl Opening {
    pub async fn read(stream: &mut (impl AsyncRead + Unpin)) -> Result<Self> {
        Self::parse(&read_body(stream).await?)
    }

    fn parse(body: &[u8]) -> Result<Self> {
        let malformed = || Error::invalid("the startup packet is malformed");
        let (code, rest) = body.split_first_chunk().ok_or_else(malformed)?;
        let version = match u32::from_be_bytes(*code) {
            TLS => return Ok(Self::AsksForTls),
            GSSAPI => return Ok(Self::AsksForGssapi),
            CANCEL => return Ok(Self::Cancel(rest.try_into().map_err(|_| malformed())?)),
            version if version >> 16 == VERSION_3_0 >> 16 => version,
            _ => return Err(Error::invalid("only version 3 of PostgreSQL's protocol is served")),
        };

        let text = str::from_utf8(rest).map_err(|_| Error::invalid("the startup packet is not UTF-8"))?;
        let mut fields = text.strip_suffix('\0').ok_or_else(malformed)?.split_terminator('\0');
        let mut parameters = BTreeMap::new();
        while let Some(name) = fields.next() {
            let value = fields.next().filter(|_| !name.is_empty()).ok_or_else(malformed)?;
            parameters.insert(name.into(), value.into());
        }
        Ok(Self::Startup(Startup { version, parameters }))
    }
}

pub fn encode_cancel(key: CancelKey) -> Vec<u8> {
    with_length(&[&CANCEL.to_be_bytes()[..], &key].concat())
}

impl Startup {
    pub fn new() -> Self {
        Self { version: VERSION_3_0, parameters: BTreeMap::new() }
    }

    /// Gives a parameter's value, which is empty if there is none.
    pub fn get(&self, name: &str) -> &str {
        self.parameters.get(name).map_or("", String::as_str)
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.parameters.insert(name.into(), value.into());
    }

    /// Gives the reply to a client that asks for a later version of the protocol, or for an extension.
    pub fn negotiation(&self) -> Option<Message> {
        let names = self.parameters.keys().map(String::as_str);
        let extensions: Vec<_> = names.filter(|name| name.starts_with(EXTENSION_PREFIX)).collect();
        let is_plain = self.version == VERSION_3_0 && extensions.is_empty();
        (!is_plain).then(|| Message::negotiation(VERSION_3_0, &extensions))
    }

    /// Encodes it for version 3.0, with no extension.
    pub fn encode(&self) -> Vec<u8> {
        let mut body = Vec::new();
        body.put_u32(VERSION_3_0);
        for (name, value) in self.parameters.iter().filter(|(name, _)| !name.starts_with(EXTENSION_PREFIX)) {
            put_text(&mut body, name);
            put_text(&mut body, value);
        }
        body.put_u8(0);
        with_length(&body)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_later_version_is_negotiated_down() {
        let Ok(Opening::Startup(startup)) = Opening::parse(b"\0\x03\0\x02user\0a\0_pq_.x\0y\0\0") else { panic!() };
        assert_eq!(startup.negotiation().unwrap().body, b"\0\x03\0\0\0\0\0\x01_pq_.x\0");
        assert_eq!(startup.encode(), b"\0\0\0\x10\0\x03\0\0user\0a\0\0");
    }

    proptest! {
        #[test]
        fn a_startup_is_read_as_it_was_written(parameters in btree_map("[a-z]{1,8}", "[^\0]{0,8}", 0..5)) {
            let startup = Startup { version: VERSION_3_0, parameters };
            prop_assert_eq!(Opening::parse(&startup.encode()[4..]), Ok(Opening::Startup(startup)));
        }

        /// Otherwise a client could show the listener one user, and the server another.
        #[test]
        fn the_server_reads_what_the_listener_has_read(rest in vec(prop_oneof![Just(0), Just(b'a'), any::<u8>()], 0..16)) {
            let body = [&VERSION_3_0.to_be_bytes()[..], &rest].concat();
            if let Ok(Opening::Startup(startup)) = Opening::parse(&body) {
                prop_assert_eq!(Opening::parse(&startup.encode()[4..]), Ok(Opening::Startup(startup)));
            }
        }
    }
}
