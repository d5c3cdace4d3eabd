//! What is kept, and when it expires. Nothing here does I/O.
//!
//! [`item::Item`] and the types inside it are stored as JSON, in the ledger and in archives. They are never sent to a
//! client: `describe_snapshot` and its like convert them to the API's types.

pub mod blueprint;
pub mod contents;
pub mod item;
pub mod kind;
pub mod room;
pub mod superblock;
pub mod sweeps;
pub mod term;
pub mod versions;
pub mod watch;
