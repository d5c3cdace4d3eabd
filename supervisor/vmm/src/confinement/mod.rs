//! How a VMM is confined: its resource limits, its view of the filesystem, and its user.
//!
//! The [`enclosure`] holds it to its limits, through a cgroup or a systemd unit. The [`launcher`] starts it inside.

mod attach;
mod cgroup;
mod child;
pub mod enclosure;
mod jail;
pub mod launcher;
mod limits;
mod unit;
