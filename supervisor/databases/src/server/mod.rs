//! One running PostgreSQL. Its owner is its superuser, so it is as hostile as any guest.

pub mod admin;
pub mod log;
pub mod process;
pub mod roles;
