//! Version 3.0 of PostgreSQL's protocol, as far as the start of a session and a simple query need it.

pub mod message;
pub mod opening;
