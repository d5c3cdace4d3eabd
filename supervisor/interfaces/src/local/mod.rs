//! Every trait, implemented for the sandboxes of this host. Each method only delegates, and decides nothing.
//!
//! This is the only code on the front doors' side that names `Sandboxes`.

mod admin;
mod guest;
mod host;
mod interfaces;
mod reports;
mod sandboxes;
mod storage;
