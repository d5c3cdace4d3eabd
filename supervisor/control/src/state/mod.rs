//! What a control plane has in memory. All of it can be made again from PostgreSQL and the master key.

pub mod control;
pub mod replica;
pub mod secrets;
pub mod stats;
