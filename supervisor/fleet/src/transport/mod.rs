//! How hosts and control planes reach each other.

pub mod peer;
pub mod tls;
