//! What leaves the host as an archive, and comes back as one: single items, and the backup of everything.

mod backup;
pub mod export;
pub mod import;
pub mod restore;
