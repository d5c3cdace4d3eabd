//! Templates, development environments, and the builds that make them.

pub mod environment;
pub mod template;
