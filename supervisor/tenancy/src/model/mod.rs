//! Decisions that need no ledger.

pub mod caller;
pub mod grant;
