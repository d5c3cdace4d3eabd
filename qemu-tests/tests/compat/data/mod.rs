//! The second promise: what users stored with a release opens whole, and its saved memory resumes.
//!
//! [`inventory`] stores one of everything, and [`readings`] reads it back through the API. [`upgrade`] does that across
//! the real programs of a release and today's. [`ledger`] is its quick stand-in, from a recorded ledger alone.
//!
//! A new kind of stored thing belongs in `inventory` and `readings` once a release has it.

mod dump;
pub mod inventory;
pub mod ledger;
mod readings;
mod upgrade;
