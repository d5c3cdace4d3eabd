//! The servers that a rig's supervisor and guests call. All are inside the rig's own namespaces.
//!
//! They may use `host`, `client` and `support`.

pub mod bucket;
pub mod bucket_proxy;
pub mod forge;
pub mod image;
pub mod internet;
pub mod postgres;
pub mod provider;
pub mod registry;
pub mod server;
mod vendors;
