//! Running programs, writing files, and what is known of this boot.

pub mod boot;
pub mod files;
pub mod journal;
pub mod signature;
pub mod state;
pub mod tool;
