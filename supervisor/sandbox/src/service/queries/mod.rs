//! Answers questions about sandboxes. Nothing here changes one.

pub mod directory;
pub mod receipts;
pub mod snapshots;
pub mod usage;
