//! What runs, guests and the API call. [`broker::Broker`] holds the state, and each other file adds one subject.

pub mod broker;
pub mod connections;
pub mod http;
pub mod mcp;
mod relay;
pub mod web;
