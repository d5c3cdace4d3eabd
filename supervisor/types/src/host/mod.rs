//! The host's settings, the appliance's routes, and what a saved guest needs of a host. These may use `base` and `api`.

pub mod appliance;
pub mod config;
pub mod host_config;
pub mod platform;
