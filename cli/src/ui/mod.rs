//! What the user sees and types: tables, progress and the terminal.

pub mod print;
pub mod terminal;
