//! The kernel's networking interfaces, with answers in plain types.

pub mod conntrack;
pub mod links;
pub mod namespace;
pub mod tap;
