//! The ledger: what exists, recorded before it does and closed only once it is seen to be gone.
//!
//! Each layer uses only those above it:
//!
//! | Layer | What it has |
//! |---|---|
//! | `error`, `model` | the error type, and the shape that every resource has |
//! | `db` | all SQL: connections, migrations, and this crate's own tables |
//! | `ledger`, [`vault`] | reads and durable writes for every crate; sealed secrets |
//! | `release`, [`audit`] | the one path that releases resources; the comparison with what really exists |
//! | [`resource`] | all that other crates need for their resources, under one name |

pub mod audit;
mod db;
mod error;
mod ledger;
mod model;
mod release;
pub mod resource;
pub mod vault;

pub use db::column::{Json, Time};
pub use db::query::{change, rows};
pub use db::schema::FORMAT;
pub use db::settings::{set_setting, setting};
pub use error::{Error, Result};
pub use ledger::Ledger;
pub use rusqlite::Connection;
