//! Installing, updating, applying a configuration, and reporting on the host.

pub mod added_packs;
pub mod apply;
pub mod boot_check;
pub mod bundle;
pub mod install;
pub mod netboot_extras;
pub mod order_error;
pub mod status;
pub mod support;
pub mod tls;
pub mod update;
