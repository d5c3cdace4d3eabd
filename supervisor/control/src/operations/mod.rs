//! What a control plane does to hosts. Each file uses only those before it in this list:
//!
//! | File | What it does |
//! |---|---|
//! | [`placement`] | offers hosts for a sandbox, the best first |
//! | [`moves`] | gives a thing to another host, or has a host copy it |
//! | [`volumes`] | freezes a volume for its move, and thaws it |
//! | [`homes`] | finds the host that builds and stores for an organization |
//! | [`loss`] | ends sandboxes whose host is away, gives up on a host, and removes one |
//! | [`upkeep`] | empties drained hosts, and deletes what is too old |

pub mod homes;
pub mod loss;
pub mod moves;
pub mod placement;
pub mod upkeep;
pub mod volumes;
