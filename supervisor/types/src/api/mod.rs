//! The requests and replies of the HTTP API. Their doc comments are the descriptions in the OpenAPI document.
//!
//! Each folder may use `base`, and the folders before it in this order: `storage`, `network`, `guest`, `sandbox`,
//! `build`, `agent`, `admin`.

pub mod admin;
pub mod agent;
pub mod build;
pub mod guest;
pub mod network;
pub mod sandbox;
pub mod storage;
