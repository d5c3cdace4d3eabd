//! What callers do inside a sandbox: commands, files and code contexts.

pub mod drift;
pub mod exec;
pub mod files;
pub mod repl;
