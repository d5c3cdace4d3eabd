//! TODO

pub mod meter;
pub mod interpreter;
pub mod job;
pub mod quiesce;
pub mod channel;
pub mod plan;
