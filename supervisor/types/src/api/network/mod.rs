//! What a sandbox may reach, and the ways into its servers.

pub mod connection;
pub mod policy;
pub mod preview;
