//! Bytes from a guest as JSON text, when they arrive in pieces that may split a character.

use base64::prelude::{BASE64_STANDARD, Engine};
use mayfly_types::{Encoding, Error, Result};
use serde::Serialize;

pub struct Decoder {
    encoding: Encoding,
    /// The start of a character whose end has not come yet.
    held: Vec<u8>,
}

impl Decoder {
    pub fn new(encoding: Encoding) -> Self {
        Self { encoding, held: Vec::new() }
    }

    pub fn held(&self) -> usize {
        self.held.len()
    }

    pub fn push(&mut self, bytes: &[u8]) -> String {
        if self.encoding == Encoding::Base64 {
            return BASE64_STANDARD.encode(bytes);
        }
        self.held.extend_from_slice(bytes);
        let is_incomplete = |tail: &[u8]| {
            str::from_utf8(tail).is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
        };
        let length = self.held.len();
        let whole =
            (length.saturating_sub(3)..length).find(|start| is_incomplete(&self.held[*start..])).unwrap_or(length);
        let text = String::from_utf8_lossy(&self.held[..whole]).into_owned();
        self.held.drain(..whole);
        text
    }

    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.held)).into_owned()
    }
}

/// JSON with no character in it that some reader takes for the end of a line.
pub fn one_line(value: &impl Serialize) -> Result<String> {
    let json = serde_json::to_string(value).map_err(Error::internal)?;
    if json.is_ascii() {
        return Ok(json);
    }
    Ok(json.replace('\u{85}', "\\u0085").replace('\u{2028}', "\\u2028").replace('\u{2029}', "\\u2029"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn mostly_text() -> impl Strategy<Value = Vec<u8>> {
        let piece = prop_oneof![
            any::<char>().prop_map(|c| c.to_string().into_bytes()),
            any::<u8>().prop_map(|byte| vec![byte])
        ];
        prop::collection::vec(piece, 0..30).prop_map(|pieces| pieces.concat())
    }

    proptest! {
        #[test]
        fn pieces_decode_as_the_whole_does(bytes in mostly_text(), size in 1..6usize) {
            let mut decoder = Decoder::new(Encoding::Utf8);
            let text: String = bytes.chunks(size).map(|piece| decoder.push(piece)).collect();
            prop_assert_eq!(text + &decoder.finish(), String::from_utf8_lossy(&bytes));
        }

        #[test]
        fn json_stays_on_one_line(text in "[a\n\r\u{b}\u{c}\u{1c}\u{85}\u{2028}\u{2029}é\\\\]*") {
            let json = one_line(&text).unwrap();
            let breaks = ['\n', '\r', '\u{b}', '\u{c}', '\u{1c}', '\u{85}', '\u{2028}', '\u{2029}'];
            prop_assert!(!json.contains(breaks));
            prop_assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
        }
    }
}
