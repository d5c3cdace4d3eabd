//! Sandboxes that the supervisor works in for an organization: the machines of builds, of bakes and of agent runs.
//!
//! They are admitted, metered and disposed of as any other, but no caller can enter one. The [`factory`] opens and
//! closes them, and the [`baker`] uses one to bake an organization's template.

pub mod baker;
pub mod factory;
pub mod lines;
pub mod sandbox;
mod warm_up;
