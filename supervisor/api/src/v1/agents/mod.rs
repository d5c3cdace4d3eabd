//! Agent runs, and what they use.

pub mod connections;
pub mod credits;
pub mod models;
pub mod runs;
pub mod workflows;
