//! Disposal: receipts, the audit, and recovery from crashes.

mod crash;
pub mod crash_state;
mod disposal;
mod external;
mod reconciler;
mod recovery;
