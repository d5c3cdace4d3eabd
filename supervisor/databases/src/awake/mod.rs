//! Which databases are running, who is connected to each, and their starts and stops.

pub mod entry;
pub mod servers;
