//! All of this crate's SQL, and the helpers with which other crates write theirs.

pub mod column;
pub mod connection;
pub mod owner_keys;
pub mod query;
pub mod readers;
pub mod reserve;
pub mod resources;
pub mod schema;
pub mod settings;
pub mod writer;
