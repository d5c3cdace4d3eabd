//! TODO

pub mod disposal;
pub mod console;
pub mod driver;
pub mod handle;
