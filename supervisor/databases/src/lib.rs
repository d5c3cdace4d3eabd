//! Managed PostgreSQL. A database is a volume, and while it is awake an internal sandbox that runs on that volume.
//!
//! The volume is all of its state, so a hibernation, a dead VMM and a power cut all end in the same start. Passwords
//! are checked here and not in the guest, so nothing wakes a database before it has shown one.
//!
//! Each layer uses only those above it:
//!
//! | Layer | What it has |
//! |---|---|
//! | `model` | a database's record and settings; SCRAM |
//! | `db` | all SQL: the ledger's, and what is run in a database |
//! | `wire` | the messages of PostgreSQL's protocol |
//! | `server` | one running PostgreSQL |
//! | `awake` | which databases run, their sessions, and their starts and stops |
//! | `service` | [`Databases`], with a file for each subject |
//! | `listener` | serves clients, from outside and from sandboxes |

mod awake;
mod db;
mod listener;
mod model;
mod server;
mod service;
mod wire;

pub use listener::clients::{DatabaseHosts, Listener, is_first_byte_of_client, serve_forwarded};
pub use listener::guests::serve_guest;
pub use listener::relay::{LOGIN_TIMEOUT, Stream};
pub use service::databases::{Databases, DatabasesParts};
pub use service::kinds::DatabaseKinds;
pub use service::queries::Endpoint;
