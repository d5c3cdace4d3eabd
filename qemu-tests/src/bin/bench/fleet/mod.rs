//! The parts that measure a fleet.

pub mod directory;
pub mod overhead;
mod simulated_hosts;
