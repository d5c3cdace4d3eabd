//! What both the agent and the service use.

pub mod context;
pub mod files;
pub mod journal;
pub mod schemas;
