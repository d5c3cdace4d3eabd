//! The client of the API: where the supervisor is, whom to trust, and how a call is made.

mod api;
pub mod connection;
mod error;
pub mod pin;

pub use api::{Call, Client, each};
pub use error::{CallError, CallResult};
