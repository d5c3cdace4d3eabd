//! All of this crate's SQL, which is for the ledger of a host, or a control plane's copy of the definitions.

pub mod definitions;
pub(crate) mod joining;
pub mod membership;
pub mod outbox;
pub(crate) mod records;
pub(crate) mod tables;
#[cfg(test)]
mod tests;
