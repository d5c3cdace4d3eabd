//! Which of a sandbox's resources belong to its machine, and which outlast a machine.

use mayfly_catalog::kind;
use mayfly_ledger::resource::Resource;

/// The kind of a resource outside the host that a caller has registered with a sandbox.
pub const EXTERNAL_KIND: &str = "external";

/// The kinds of resource that a sandbox keeps while it is hibernated.
const LASTING_KINDS: [&str; 5] =
    [EXTERNAL_KIND, mayfly_tenancy::KEY_KIND, kind::ATTACHMENT, kind::SAVED_STATE, kind::REMOTE_OBJECT];

/// Tells whether a resource is released with its machine, rather than kept while its sandbox is hibernated.
pub fn is_of_machine(resource: &Resource) -> bool {
    !LASTING_KINDS.contains(&resource.kind.as_str())
}
