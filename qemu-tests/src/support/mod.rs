//! General helpers of the tests. They use nothing else of this crate.

pub mod files;
pub mod process;
pub mod text;
pub mod wait;
