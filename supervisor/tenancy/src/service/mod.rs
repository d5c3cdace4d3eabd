//! What the crate does for its callers. `tenancy` has the type, and each other file adds the methods for one subject.

pub mod client;
pub mod events;
mod feeds;
pub mod idempotency;
mod keys;
pub mod managed;
pub mod oauth;
mod orgs;
mod people;
pub mod people_change;
mod revocations;
pub mod sandbox_keys;
mod shares;
pub mod tenancy;
