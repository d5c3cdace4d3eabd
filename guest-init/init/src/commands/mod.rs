//! Starts commands, keeps their output, and reaps them.

mod execute;
mod output;
mod process;
mod spawn;
pub mod table;
