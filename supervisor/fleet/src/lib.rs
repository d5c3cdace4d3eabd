//! What hosts and control planes say to each other, and a host's side of that.
//!
//! A host's own ledger stays the truth about what it has. Triggers note each change in an outbox, which the host sends
//! in numbered batches. The reply brings the fleet's definitions, and the orders that wait for the host.
//!
//! Each layer uses only those above it:
//!
//! | Layer | What it holds |
//! |---|---|
//! | [`protocol`] | the messages |
//! | [`transport`] | mutual TLS, and the client of the other side |
//! | [`db`] | the outbox, and the tables that every host has a copy of |
//! | `member` | joining, claims, the exchange with the control planes, orders, and the bucket |

pub mod db;
mod member;
pub mod protocol;
pub mod transport;

pub use member::door::Door;
pub use member::enrolment::{enrol, resume};
pub use member::link::Link;
pub use member::shared_state::SharedStates;
pub use member::state::{Member, MemberParts};
