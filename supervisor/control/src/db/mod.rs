//! All SQL. Each function takes a connection or a transaction, so that its caller decides what commits together.

pub mod attempts;
pub mod claims;
pub mod connection;
pub mod credits;
pub mod definitions;
pub mod directory;
pub mod events;
pub mod hosts;
pub mod orders;
pub mod orgs;
pub mod replica;
pub mod saved;
pub mod schema;
pub mod things;
pub mod usage;
