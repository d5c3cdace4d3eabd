//! What the control plane and the envd proxy share.

pub mod core;
pub mod drafts;
pub mod tokens;
