//! Errors, ids, units, limits, text and certificates. These use nothing else in the crate.

pub mod error;
pub mod id;
pub mod limits;
pub mod media;
pub mod outcome;
pub mod text;
pub mod tls;
pub mod units;
pub mod wire;
