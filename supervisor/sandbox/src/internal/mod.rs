//! TODO

pub mod warm_up;
pub mod sandbox;
