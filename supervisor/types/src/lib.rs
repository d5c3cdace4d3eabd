//! Ids, API types, error codes and the configuration schema, shared by the supervisor and the CLI.
//!
//! There are three layers, and each uses only those before it: `base`, `api` and `host`. Other crates see none of
//! these folders, because everything is exported from here.

mod api;
mod base;
mod host;

pub use api::admin::audit::*;
pub use api::admin::fleet::*;
pub use api::admin::health::*;
pub use api::admin::identity::*;
pub use api::admin::people::*;
pub use api::admin::tenancy::*;
pub use api::admin::usage::*;
pub use api::agent::model::*;
pub use api::agent::run::*;
pub use api::agent::workflow::*;
pub use api::build::environment::*;
pub use api::build::template::*;
pub use api::guest::drift::*;
pub use api::guest::exec::*;
pub use api::guest::files::*;
pub use api::guest::repl::*;
pub use api::network::connection::*;
pub use api::network::policy::*;
pub use api::network::preview::*;
pub use api::sandbox::disposal::*;
pub use api::sandbox::external::*;
pub use api::sandbox::lifecycle::*;
pub use api::sandbox::name::*;
pub use api::sandbox::origin::*;
pub use api::sandbox::snapshot::*;
pub use api::storage::database::*;
pub use api::storage::kept::*;
pub use api::storage::volume::*;
pub use base::error::*;
pub use base::id::*;
pub use base::outcome::*;
pub use base::units::*;
pub use base::wire::{name_or_object, switch, wire_name};
pub use base::{limits, media, text, tls};
pub use host::{appliance, config, host_config, platform};
