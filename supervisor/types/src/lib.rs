//! Ids, API types, error codes and the configuration schema, shared by the supervisor and the CLI.

pub mod config;
mod disposal;
mod error;
mod exec;
mod files;
mod health;
mod id;
pub mod limits;
mod network;
mod sandbox;
mod units;

pub use disposal::*;
pub use error::*;
pub use exec::*;
pub use files::*;
pub use health::*;
pub use id::*;
pub use network::*;
pub use sandbox::*;
pub use units::*;
