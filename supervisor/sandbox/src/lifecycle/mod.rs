//! TODO

pub mod claim;
pub mod recovery;
pub mod snapshots;
pub mod fork;
pub mod change;
pub mod hibernation;
pub mod create;
pub mod saver;
