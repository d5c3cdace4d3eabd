//! TODO

pub mod drift;
pub mod contexts;
pub mod ssh;
pub mod tunnel;
pub mod tree;
pub mod files;
pub mod exec;
pub mod access;
