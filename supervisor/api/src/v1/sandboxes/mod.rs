//! A sandbox's life, from its create to its receipt.

pub mod disposal;
pub mod external;
pub mod lifecycle;
pub mod logs;
pub mod ports;
pub mod states;
