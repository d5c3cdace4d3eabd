//! The host: its limits, its network, what it keeps guests from, and how it is installed and started.

mod disk;
mod egress;
mod hostile;
mod input;
mod isolation;
mod network;
mod operations;
mod package;
mod startup;
