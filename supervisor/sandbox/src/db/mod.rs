//! TODO

pub mod usage;
pub mod sandboxes;
