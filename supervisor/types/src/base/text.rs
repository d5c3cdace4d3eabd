//! Turns the bytes of a file that a person saved into text.

use encoding_rs::UTF_8;

use crate::base::error::{Error, Result};

/// Decodes UTF-8, or UTF-16 that starts with a byte-order mark. The mark is dropped. Anything else is refused.
pub fn decode(file: &[u8]) -> Result<String> {
    let (text, _encoding, is_malformed) = UTF_8.decode(file);
    if is_malformed || text.contains('\0') {
        return Err(Error::invalid("the file is not UTF-8 text: save it as UTF-8"));
    }
    Ok(text.into_owned())
}
