//! The host, its organizations and its reports.

pub mod appliance;
pub mod fleet;
pub mod host;
pub mod identity;
pub mod people;
pub mod reports;
pub mod shares;
pub mod tenancy;
