//! Snapshots, volumes, and archives of them.

pub mod archives;
pub mod databases;
pub mod snapshots;
pub mod store;
pub mod volumes;
