//! Managed PostgreSQL, used through PostgreSQL's own programs and other people's drivers.

mod backups;
mod clients;
mod durability;
mod lifecycle;
mod sandboxes;
