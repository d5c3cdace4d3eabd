//! The life of a sandbox: bake, create, use, dispose.
//!
//! [`Sandboxes`] is what the front doors call. Each sandbox has one task that owns it (`owner`), and that task's
//! decisions are a pure function (`life`). A sandbox holds a machine (`machine`), as do bakes, and every machine
//! leaves by the same release of its recorded resources.


mod service;
mod upkeep;
mod internal;
mod pool;
mod guest;
mod instance;
mod images;
mod lifecycle;
mod machine;
mod host;
mod db;
mod model;
pub use guest::access::Access;
pub use images::built_in::{guest_directory, seal_guest};
pub use lifecycle::saver::Captured;
pub use instance::console::Console;
pub use guest::contexts::RunningCode;
pub use guest::exec::{Output, OutputEvent};
pub use host::external::outside_resources_left;
pub use service::gateway::Gateway;
pub use host::context::Host;
pub use mayfly_vmm::software;
pub use model::redact::Redactor;
pub use host::restore::{Outside, restore_backup};
pub use model::samples::Sample;
pub use service::front::Sandboxes;
pub use images::templates::{Parent, Root};
pub use guest::tree::Spot;
pub use guest::tunnel::Tunnel;
pub use internal::warm_up::Tail;
pub use internal::sandbox::{InternalSandbox, InternalSandboxSpec, Log, as_root};
