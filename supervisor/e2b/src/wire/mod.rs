//! E2B's formats. Nothing here knows of a sandbox.

pub mod connect;
pub mod recipe;
pub mod reply;
pub mod values;
