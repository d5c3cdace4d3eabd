//! What hosts call. [`routes`] finds out which host is calling, and each other file answers one kind of call.

pub mod arrivals;
pub mod claims;
pub mod enrolment;
pub mod exchange;
pub mod routes;
pub mod saved;
