//! Accepts connections, and sends each request to its front door.

pub mod connections;
pub mod divert;
pub mod router;
pub mod server;
