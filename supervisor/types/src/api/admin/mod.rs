//! Organizations, keys, usage, and the supervisor's health.

pub mod health;
pub mod tenancy;
pub mod usage;
