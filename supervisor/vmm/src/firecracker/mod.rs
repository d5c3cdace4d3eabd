//! The driver for Firecracker, on KVM.
//!
//! It has the same confinement as QEMU, in place of upstream's jailer, and its own seccomp filters.

mod api;
mod console;
mod directory;
mod driver;
mod vm;

pub(crate) use self::directory::runs_in;
pub use self::driver::{Firecracker, software};
pub(crate) use self::vm::FirecrackerMonitor;
