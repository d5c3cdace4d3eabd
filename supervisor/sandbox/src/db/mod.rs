//! All of this crate's SQL, and the types that it stores in the ledger.
//!
//! Each function takes a connection and plain values, so that its caller decides what commits together. This layer
//! uses only `model`.

pub mod bakes;
pub mod kept;
pub mod moves;
pub mod receipts;
pub mod restore;
pub mod sandboxes;
pub mod secrets;
pub mod spending;
mod stored;
pub mod trees;
pub mod usage;
pub mod usage_sums;
