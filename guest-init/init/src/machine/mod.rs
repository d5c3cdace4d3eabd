//! What the supervisor asks of the guest as a whole: its identity, its disks, its meters, and its drift.

pub mod disks;
pub mod drift;
pub mod identity;
pub mod meters;
