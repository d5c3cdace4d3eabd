//! Volumes, databases, and the owner and expiry of everything that is kept.

pub mod database;
pub mod kept;
pub mod volume;
