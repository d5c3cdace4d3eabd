//! A fleet on this machine: PostgreSQL, a bucket, control planes behind HAProxy, and hosts that are rigs.

mod behind;
pub mod centre;
pub mod hosts;
