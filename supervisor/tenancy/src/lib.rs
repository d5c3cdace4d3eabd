//! Organizations, their keys and credits, the log of who did what, and requests that must take effect only once.
//!
//! Each layer uses only those above it:
//!
//! | Layer | What it has |
//! |---|---|
//! | `model` | callers and what they may do; budgets; the rules of an OAuth grant |
//! | `db` | all SQL, and the stored types |
//! | `service` | [`Tenancy`], with a file for each subject |

mod db;
mod model;
mod service;
#[cfg(test)]
mod tests;

pub use db::orgs::{find as find_org, operator as operator_org};
pub use db::{accounts, credits};
pub use model::account::{GatewayAccount, SettledCall};
pub use model::budget::{Budget, Expense};
pub use model::caller::{Caller, Need};
pub use service::idempotency::{Attempt, IdempotencyKey};
pub use service::managed::DatabaseOwner;
pub use service::people_change::PeopleChange;
pub use service::sandbox_keys::{KIND as KEY_KIND, SandboxKeys};
pub use service::tenancy::Tenancy;

/// The connection on which a request has come.
pub mod client {
    pub use crate::service::client::{
        ClientConnection, UsedShare, admit_database_client, admit_visitor, note_entry, serve,
    };
}

/// The log of who did what.
pub mod events {
    pub use crate::db::events::expire;
    pub use crate::service::events::{Act, latest_limit};
}

/// OAuth for MCP clients.
pub mod oauth {
    pub use crate::model::grant::{ACCESS_LIFE, Proof, Tokens};
    pub use crate::service::oauth::Client;
}
