//! All of this crate's SQL, and the stored types.

pub mod builds;
pub mod repositories;
