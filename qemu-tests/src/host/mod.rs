//! The rig: a supervisor on a host of its own, and the census of what that host holds. It may use `client` and `support`.

pub mod census;
mod cgroups;
mod namespaced;
pub mod rig;
mod seed;
pub mod small_disk;
