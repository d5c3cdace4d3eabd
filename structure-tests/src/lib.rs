//! Reads the workspace's own source, for the tests that keep its structure.
//!
//! `source` loads a crate's modules, `paths` finds what each one names, and `imports` looks for cycles among them.

mod imports;
mod paths;
mod source;

pub use imports::{Import, cycles, imports};
pub use source::{Module, modules_in};
