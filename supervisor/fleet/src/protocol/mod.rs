//! The messages between hosts and control planes.
//!
//! The two sides may be one release apart. So a field is only ever added, with a default, and unknown ones are ignored.

pub mod calls;
pub mod changes;
pub mod token;

/// The version of the definitions that a host must have before it serves a request.
pub const DEFINITIONS_HEADER: &str = "mayfly-definitions";
/// The id of a key that the sender has checked already.
pub const VOUCHED_HEADER: &str = "mayfly-vouched-key";
/// A [`calls::StorageNote`], as JSON.
pub const STORAGE_HEADER: &str = "mayfly-stored-elsewhere";
/// The headers that only the two sides may set.
pub const OWN_HEADERS: [&str; 3] = [DEFINITIONS_HEADER, VOUCHED_HEADER, STORAGE_HEADER];

/// A request for this path turns its connection into one that speaks PostgreSQL's protocol.
pub const DATABASE_PATH: &str = "/fleet/1/database";
