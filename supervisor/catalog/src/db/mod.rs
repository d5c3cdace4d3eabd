//! All of this crate's SQL. The functions run inside a ledger transaction that their caller opens.

pub mod attachments;
pub mod items;
pub mod references;
pub mod restore;
