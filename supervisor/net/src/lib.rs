//! The guests' network: a pool of slots, the firewall around them, and a resolver in each.
//!
//! A slot is a namespace with a tap for the guest and a veth pair to the host. Its firewall rules never change. What
//! a guest may reach is decided by the slot's routes, so applying a policy is a netlink call and runs no program.
//!
//! A namespace has no name and no mount: the supervisor's descriptor and the VMM in it keep it alive. When both are
//! gone the kernel removes it and its links, whatever killed them.
//!
//! Each module uses only those above it:
//!
//! - `kernel`: namespaces, links, routes, the tap and connection tracking.
//! - `policy`: the addresses of slots, the firewall, and a slot's routes.
//! - `servers`: the resolver and the gateway that listen in each slot.
//! - `slot`: one slot, from its building to its scrubbing.
//! - `probe`: the proof that a packet from a slot gets through the host.
//! - `pool`: all the slots, and the resource kind for them.

mod kernel;
mod policy;
mod pool;
mod probe;
mod servers;
mod slot;

pub use kernel::tap::{TAP, TapError, open_tap};
pub use policy::firewall::Firewall;
pub use policy::obstacles::Obstacle;
pub use policy::pace::Pace;
pub use pool::{KIND, Network, Reservation, ReserveError};
pub use probe::Passage;
pub use servers::gateway::Gateway;
pub use servers::name_servers::NameServers;
pub use slot::{Slot, Traffic};
