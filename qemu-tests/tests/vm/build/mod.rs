//! Templates and environments, from their definitions.

mod builds;
mod compose;
mod drift;
mod environments;
mod templates;
