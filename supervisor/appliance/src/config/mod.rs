//! The configuration: where it is found, which one is in force, and the network that it sets up.

pub mod history;
pub mod network;
pub mod offer;
pub mod settings;
