//! Commands for snapshots, volumes, databases, backups and the store.

pub mod backup;
pub mod databases;
pub mod kept;
pub mod snapshots;
pub mod volumes;
