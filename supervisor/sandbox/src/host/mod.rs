//! What this host provides: its ledger, store, network and VMM, its capacity, and the kinds of resource on it.
//!
//! Nothing here knows of a running sandbox. This layer uses `model` and `db`.

pub mod capacity;
pub mod context;
pub mod external;
pub mod fleet;
pub mod open;
pub mod paths;
pub mod platform;
pub mod pressure;
pub mod restore;
pub mod site;
pub mod stats;
pub mod system_limits;
pub mod tasks;
