//! The life of a sandbox: bake, create, use, dispose.
//!
//! [`open_host`] opens what the host provides, and [`Sandboxes`] is what the rest of the supervisor calls. The modules
//! are layers, and each uses only those before it:
//!
//! | Layer | What it is for |
//! |---|---|
//! | `model` | decisions and plain data, which are tested without a VM |
//! | `db` | all of this crate's SQL, and the stored types |
//! | `host` | the ledger, store, network and VMM of this host, and its capacity |
//! | `machine` | one VMM process and its resources |
//! | `images` | what machines start from: templates, bakes and saved guests |
//! | `instance` | one live sandbox: its state driver, its published state and its disposal |
//! | `guest` | calls into a running guest: commands, files and tunnels |
//! | `pool` | spare machines that wait for a create |
//! | `service` | the operations that callers ask for, behind [`Sandboxes`] |
//!
//! A create is in `service::lifecycle::create`, a command in `guest::exec`, and a destroy in `instance::disposal`.

mod db;
mod guest;
mod host;
mod images;
mod instance;
mod machine;
mod model;
mod pool;
mod service;

pub use db::usage_sums::{Grouping, Selection};
pub use guest::access::Access;
pub use guest::contexts::RunningCode;
pub use guest::exec::as_root;
pub use guest::output::{Ends, Gathered, Output, OutputEvent};
pub use guest::tree::Spot;
pub use guest::tunnel::Tunnel;
pub use host::context::Host;
pub use host::external::outside_resources_left;
pub use host::fleet::{Claim, Fleet, HeldClaim, MachineClaim, StoredElsewhere};
pub use host::open::{HostParts, OpenedHost, open_host, open_outbound};
pub use host::restore::{Outside, restore_backup};
pub use host::site::trust;
pub use images::guest_files::{guest_directory, seal_guest};
pub use images::templates::{Parent, Root};
pub use instance::console::Console;
pub use machine::lazy::pager::serve_as_pager;
pub use mayfly_vmm::software;
pub use model::admission::{Promised, THE_ORGANIZATION, check_quota};
pub use model::filter::{Listing, MetadataFilter, no_such_sandbox};
pub use model::redact::Redactor;
pub use model::resources::{BRANCH_KIND, ROLE_KIND};
pub use model::samples::Sample;
pub use service::front::Sandboxes;
pub use service::front::fleet::{Described, Load, Portable};
pub use service::gateway::Gateway;
pub use service::guest::PreviewPolicy;
pub use service::internal::factory::InternalSandboxSpec;
pub use service::internal::lines::{Log, Tail};
pub use service::internal::sandbox::InternalSandbox;
pub use service::lifecycle::databases::{DatabaseProvider, ProvidedDatabase};
pub use service::lifecycle::saver::Captured;
pub use service::queries::usage::SandboxAccount;
pub use service::queries::usage::{check_group_count, check_starts, owner_for, parse_grouping};

/// SQL for what a row of `usage`, joined with `usage_details AS details`, is of.
pub mod usage_columns {
    pub use crate::db::usage_sums::{KIND, NAME, OWNER};
}
