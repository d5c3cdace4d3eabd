//! Spare machines, which are started ahead of time so that a create need only claim one.
//!
//! [`spare`] makes one, and [`pools`] decides how many there are. [`first_bakes`] makes bakes ahead of time too. This
//! layer uses `model`, `host`, `machine` and `images`.

pub mod first_bakes;
pub mod pools;
pub mod spare;
