//! What the kernel and systemd start.

pub mod agent;
pub mod console;
pub mod initrd;
pub mod setup;
