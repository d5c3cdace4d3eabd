//! The data directory's disk: the one account of its room, and the measurements behind that.

pub mod account;
mod measure;
