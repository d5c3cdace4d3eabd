//! TODO

pub mod kept;
pub mod doctor;
pub mod reconciler;
pub mod audit;
