//! The rig for tests and benchmarks that boot real microVMs.
//!
//! A [`Rig`] is a host of its own: network, process and mount namespaces with no route out. Whatever it starts dies
//! with it, and what it holds can be counted without asking the product.
//!
//! Each layer uses only those before it:
//!
//! 1. `support` and `skip`: waiting, running programs, and skipping a test.
//! 2. `client`: a plain HTTP client of the API.
//! 3. `host`: the rig, and the census of what it holds.
//! 4. `services`: the servers that a supervisor and its guests call.
//! 5. `fleet`: several rigs behind control planes.
//! 6. [`appliance`]: servers that boot the real image, and their network.

#![allow(clippy::unwrap_used, reason = "a rig that cannot do its part should fail the test there and then")]

pub mod appliance;
mod client;
mod fleet;
mod host;
mod services;
mod skip;
mod support;

pub use client::api::{Api, Reply, URL};
pub use client::events::Events;
pub use client::sandbox::Sandbox;
pub use client::state::guest_endings;
pub use fleet::centre::{Centre, JOIN_PORT};
pub use fleet::hosts::{Cut, Fleet};
pub use host::census::Census;
pub use host::rig::Rig;
pub use host::small_disk::SmallDisk;
pub use services::bucket::Bucket;
pub use services::bucket_proxy::{BucketProxy, Call, Dialect, Mishap};
pub use services::forge::Forge;
pub use services::image::{Image, Layer, debian_tool};
pub use services::internet::Internet;
pub use services::postgres::{Acknowledged, Database, Load, Postgres};
pub use services::provider::{Provider, Turn};
pub use services::registry::Registry;
pub use services::server::{Received, Server, Wire};
pub use skip::given;
pub use support::files::write_files;
pub use support::process::{Owned, program, succeeded};
pub use support::text::assert_contains;
pub use support::wait::{TIMEOUT, eventually, in_parallel, until};
