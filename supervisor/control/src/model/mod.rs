//! Decisions that need neither PostgreSQL nor a host.

pub mod host;
pub mod receipts;
