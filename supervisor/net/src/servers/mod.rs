//! What the supervisor serves to a guest from inside its slot: names, and the gateway.

pub mod gateway;
pub mod name_servers;
pub mod resolver;
