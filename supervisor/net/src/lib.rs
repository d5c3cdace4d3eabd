//! The guests' network: a pool of slots, the firewall around them, and a resolver in each.
//!
//! A slot is a namespace with a tap for the guest and a veth pair to the host. Its firewall rules never change. What
//! a guest may reach is decided by the slot's routes, so applying a policy is a netlink call and runs no program.
//!
//! A namespace has no name and no mount: the supervisor's descriptor and the VMM in it keep it alive. When both are
//! gone the kernel removes it and its links, whatever killed them.

mod conntrack;
mod dns;
mod egress;
mod firewall;
mod forwarding;
mod gateway;
mod links;
mod namespace;
mod pool;
mod range;
mod slot;

pub use dns::NameServers;
pub use firewall::Firewall;
pub use gateway::Gateway;
pub use pool::{KIND, Network, Reservation, ReserveError};
pub use slot::{Slot, TAP, Traffic, open_tap};
