//! All SQL: that of the ledger's tables, and what the supervisor runs in a database.

pub mod databases;
pub mod roles;
pub mod statements;
