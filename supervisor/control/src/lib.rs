//! A fleet's control plane. It keeps nothing of its own, so any number can run behind one address.
//!
//! It checks who is calling, finds or chooses a host, and passes the request on to that host's API. Only what must hold
//! across hosts is decided here, by a transaction in PostgreSQL.
//!
//! Each layer uses only those above it:
//!
//! | Layer | What it holds |
//! |---|---|
//! | `model` | the choice of a host, and the receipts of sandboxes whose host is away |
//! | `db` | all SQL |
//! | `state` | [`Control`]: the connections, the keys, and a copy of the definitions |
//! | `members` | what hosts call: joining, exchanges, claims and the bucket |
//! | `operations` | placing, moving, giving up on a host, and the rounds of upkeep |
//! | `front` | what clients call |
//! | `serve` | the two listeners |

mod db;
mod front;
mod members;
mod model;
mod operations;
mod serve;
mod state;

pub use serve::serve;
pub use state::control::Control;
