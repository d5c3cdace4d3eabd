//! Agent runs, and the models, workflows and schedules behind them.

pub mod model;
pub mod run;
pub mod workflow;
