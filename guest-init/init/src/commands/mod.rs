//! Starts commands, keeps their output, and reaps them.

mod output;
mod process;
mod spawn;
pub mod table;
