//! [`catalog::Catalog`] holds the state, and each other file adds the methods of one subject.

pub mod archives;
pub mod attachments;
pub mod catalog;
pub mod collection;
pub mod copies;
pub mod databases;
mod deletion;
mod expiry;
mod fetching;
mod items;
pub mod lazy;
pub mod open;
pub mod sharing;
mod snapshots;
mod tags;
pub mod templates;
mod tier;
pub mod volume_file;
mod volume_moves;
mod volumes;
