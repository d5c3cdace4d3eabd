//! What the crate does for its callers. `tenancy` has the type, and each other file adds the methods for one subject.

pub mod events;
pub mod idempotency;
mod keys;
pub mod oauth;
mod orgs;
pub mod sandbox_keys;
pub mod tenancy;
