//! TODO

pub mod index;
pub mod samples;
pub mod trace;
pub mod redact;
pub mod admission;
pub mod accumulator;
pub mod demand;
pub mod state_machine;
