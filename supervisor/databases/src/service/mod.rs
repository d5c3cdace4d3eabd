//! [`databases::Databases`] holds the state, and each other file adds the methods of one subject.

pub mod access;
mod backups;
mod changes;
mod creation;
pub mod databases;
mod deletion;
pub mod kinds;
pub mod queries;
mod sandboxes;
mod upkeep;
