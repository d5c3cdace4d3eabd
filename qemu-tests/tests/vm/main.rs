//! Tests that boot real microVMs. They are one program, so that they are linked once.

#![allow(clippy::unwrap_used, reason = "helpers of tests fail as tests do")]

mod agent;
mod build;
mod cleanup;
mod databases;
mod fleet;
mod front;
mod guest;
mod host;
mod sandbox;
mod state;
mod support;
