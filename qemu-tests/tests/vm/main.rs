//! Tests that boot real microVMs. They are one program, so that they are linked once.

#![allow(clippy::unwrap_used, reason = "helpers of tests fail as tests do")]

mod bulk;
mod cli;
mod clients;
mod disposal;
mod exec;
mod files;
mod input;
mod isolation;
mod lifecycle;
mod network;
mod startup;
