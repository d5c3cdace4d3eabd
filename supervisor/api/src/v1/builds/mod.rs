//! Templates, repositories and environments.

pub mod environments;
pub mod templates;
