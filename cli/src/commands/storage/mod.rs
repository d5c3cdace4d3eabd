//! Commands for snapshots, volumes, backups and the store.

pub mod backup;
pub mod kept;
pub mod snapshots;
pub mod volumes;
