//! The one file that configures an appliance.

mod check;
mod disk;
mod file;
mod lines;
mod schema;

pub use disk::DiskSelector;
pub use schema::*;
