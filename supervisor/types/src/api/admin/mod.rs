//! Organizations, keys, usage, the audit and the supervisor's health.

pub mod audit;
pub mod fleet;
pub mod health;
pub mod identity;
pub mod people;
pub mod tenancy;
pub mod usage;
