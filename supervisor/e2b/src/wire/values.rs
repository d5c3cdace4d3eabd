//! Values as the SDKs expect them.

use axum::http::HeaderMap;
use jiff::Timestamp;

/// The SDKs decide by this version what they may ask for.
pub const ENVD_VERSION: &str = "0.6.4";
/// The user as whom commands run, unless the template has one of its own.
pub const DEFAULT_USER: &str = "user";

/// Gives a header's value, if it is text.
pub fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Writes a time in milliseconds, since Python's parser takes no more than microseconds.
pub fn time(at: Timestamp) -> String {
    format!("{at:.3}")
}
