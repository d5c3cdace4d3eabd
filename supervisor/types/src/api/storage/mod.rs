//! Volumes, and the owner and expiry of everything that is kept.

pub mod kept;
pub mod volume;
