//! Decisions and checks that need no ledger, network or sandbox.

pub mod budget;
pub mod callback;
pub mod cron;
pub mod failure;
pub mod file_name;
pub mod retention;
pub mod schema;
pub mod text;
pub mod workflow;
