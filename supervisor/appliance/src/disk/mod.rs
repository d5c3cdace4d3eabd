//! Disks, their partitions, the ESP and the data partition.

pub mod data;
pub mod disks;
pub mod esp;
pub mod layout;
pub mod partition_type;
