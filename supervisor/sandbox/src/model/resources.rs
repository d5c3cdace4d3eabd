//! Which of a sandbox's resources belong to its machine, and which outlast a machine.

use mayfly_catalog::kind;
use mayfly_ledger::resource::Resource;

/// The kind of a resource outside the host that a caller has registered with a sandbox.
pub const EXTERNAL_KIND: &str = "external";

/// The kind of a sandbox's role in a database. The resource's name is the role's, which is the sandbox's id.
pub const ROLE_KIND: &str = "database_role";
/// The kind of a sandbox's own branch of a database. The resource's name is the branch's id.
pub const BRANCH_KIND: &str = "database_branch";

/// The kinds of resource that a sandbox keeps while it is hibernated.
const LASTING_KINDS: [&str; 8] = [
    EXTERNAL_KIND,
    ROLE_KIND,
    BRANCH_KIND,
    mayfly_tenancy::KEY_KIND,
    kind::ATTACHMENT,
    kind::SAVED_STATE,
    kind::REMOTE_OBJECT,
    kind::SHARED_STATE,
];

/// Tells whether a resource is released with its machine, rather than kept while its sandbox is hibernated.
pub fn is_of_machine(resource: &Resource) -> bool {
    !LASTING_KINDS.contains(&resource.kind.as_str())
}
