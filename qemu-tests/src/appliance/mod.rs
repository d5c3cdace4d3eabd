//! The rig for the appliance: servers under OVMF that boot the real image, and a network to put them on.
//!
//! It may use `client` and `support`.

mod disk;
mod lab;
mod login;
mod server;
mod tools;

pub use disk::{Bus, Disk, Fault};
pub use lab::{Lab, Netboot};
pub use login::Login;
pub use server::{Server, has_kvm};
pub use tools::{AdminKey, script, tool_file};

pub use crate::support::process::Owned;

/// The templates that an appliance has by default.
pub const ALL_TEMPLATES: [&str; 3] = ["base", "containers", "code-interpreter"];
