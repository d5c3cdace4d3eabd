//! Plain data and decisions, which are tested without a VM.

pub mod record;
pub mod scram;
pub mod settings;
