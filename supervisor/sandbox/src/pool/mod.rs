//! TODO

pub mod spare;
pub mod pools;
