//! Commands, files and code inside a sandbox.

pub mod exec;
pub mod files;
pub mod processes;
pub mod repl;
