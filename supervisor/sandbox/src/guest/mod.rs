//! Calls into a running sandbox's guest: commands, files, tunnels, SSH and the code interpreter.
//!
//! Each call goes through an [`access::Access`], which keeps the sandbox active. It may use the guest's control channel
//! and write events and replies to the ledger, but cannot change the sandbox's state. The guest is hostile, so every
//! answer is bounded. This layer uses `instance` and `machine`.

pub mod access;
pub mod contexts;
pub mod drift;
pub mod exec;
mod files;
pub mod output;
mod ssh;
mod transcript;
mod transfer;
pub mod tree;
pub mod tunnel;
