//! Fetching the system from the server that the machine was booted from.
//!
//! Nothing that the network says is trusted. It only suggests places, and what is found there must have been signed.

pub mod dhcp;
pub mod download;
mod lease;
mod locations;
pub mod root;
mod tftp;
