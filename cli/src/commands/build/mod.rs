//! Commands for templates, repositories and environments.

pub mod builds;
pub mod repositories;
pub mod templates;
pub mod up;
