//! Running programs, writing files, checking signatures, and what is known of this machine and this boot.

pub mod boot;
pub mod drivers;
pub mod files;
pub mod journal;
pub mod kernel_log;
pub mod memory;
pub mod part;
pub mod ports;
pub mod signature;
pub mod signed_archive;
pub mod state;
pub mod tool;
