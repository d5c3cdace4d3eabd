//! Decisions that need no ledger or network.

pub mod grants;
pub mod page;
pub mod screen;
pub mod scrub;
pub mod target;
