//! The host, its organizations and its reports.

pub mod appliance;
pub mod host;
pub mod reports;
pub mod tenancy;
