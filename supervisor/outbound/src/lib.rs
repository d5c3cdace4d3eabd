//! The one client for URLs that users give. It resolves a name once, checks the addresses, and dials those.
//!
//! It follows no redirect: that could carry a credential elsewhere, or pass a login page off as success.

mod client;
mod lookup;
mod request;

pub use client::{CallError, Outbound, TIMEOUT};
pub use lookup::{Lookup, SystemLookup};
pub use request::Request;
