//! One run at work: its plan, its workspace, its tools, and the loop that asks the model and calls the tools.

mod compute;
pub mod execution;
pub mod plan;
mod prompt;
mod tools;
mod workspace;
