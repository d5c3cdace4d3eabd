//! One live sandbox: the task that drives its state, and the handle through which everything else reaches it.
//!
//! Each sandbox has one [`driver::StateDriver`], which alone can write its [`published`] state. Everyone else holds a
//! [`handle::SandboxHandle`], reads that state, and sends the driver a [`request`]. Slow work runs as a [`task`], one
//! at a time. Whatever the reason for its end, a sandbox leaves through [`disposal`].
//!
//! This layer uses `model`, `db`, `host` and `machine`.

mod change;
pub mod console;
mod console_log;
pub mod disposal;
pub mod driver;
pub mod handle;
pub mod published;
pub mod registry;
mod request;
mod stall;
pub mod task;
