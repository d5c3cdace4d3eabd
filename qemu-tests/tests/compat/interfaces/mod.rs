//! The first promise: a program that was written against a release keeps working.
//!
//! Each module asks the built programs about one interface from outside. It can record a release's answer, and has a
//! test that holds today's answer to every recorded one.

pub mod commands;
mod help;
pub mod metrics;
pub mod openapi;
mod schema;
pub mod settings;
pub mod templates;
