//! Talking to models.

pub mod client;
pub mod conversation;
pub mod dialect;
mod response;
