//! What a guest may reach: the addresses of slots, the firewall around them, and each slot's routes.

pub mod egress;
pub mod firewall;
pub mod forwarding;
pub mod obstacles;
pub mod pace;
pub mod range;
