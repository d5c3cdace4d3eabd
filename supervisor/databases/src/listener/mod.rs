//! Serves PostgreSQL's protocol. The start of a session is read here, and all that follows is passed on unread.

pub mod clients;
pub mod guests;
pub mod relay;
