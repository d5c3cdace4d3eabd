//! What E2B serves from inside a sandbox: its processes, its files and its ports.

pub mod filesystem;
pub mod process;
pub mod proxy;
pub mod transfer;
pub mod visitor;
