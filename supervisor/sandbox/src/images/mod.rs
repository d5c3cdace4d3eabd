//! TODO

pub mod templates;
pub mod sources;
pub mod bakes;
pub mod built_in;
