//! What a sandbox takes from the template or the commit that it is made from.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub const DEFAULT_TEMPLATE: &str = "base";
/// `base` with podman, Compose and buildah. Builds run on it, with the programs in its /usr/lib/mayfly.
pub const CONTAINERS_TEMPLATE: &str = "containers";
/// `base` with a Python kernel that is running already. An alias, or an organization's own template, may take its name.
pub const INTERPRETER_TEMPLATE: &str = "code-interpreter";
/// `base` with Docker Engine running already. An alias, or an organization's own template, may take its name.
pub const DOCKER_TEMPLATE: &str = "docker";
/// The template in which managed databases run.
pub const POSTGRESQL_TEMPLATE: &str = "postgresql";
/// The built-in templates that a host may be without.
pub const OPTIONAL_TEMPLATES: [&str; 4] =
    [CONTAINERS_TEMPLATE, INTERPRETER_TEMPLATE, DOCKER_TEMPLATE, POSTGRESQL_TEMPLATE];
/// A template that has this variable, with the value 1, boots systemd.
pub const SYSTEMD_VARIABLE: &str = "MAYFLY_SYSTEMD";
/// A prebuild that has this variable, with the value 1, has mounts or services that its guests set up as they boot.
pub const BOOT_PLAN_VARIABLE: &str = "MAYFLY_BOOT_PLAN";

/// A script that has /etc/profile set PATH only where there is none, so that a login shell keeps an image's own.
pub const KEEP_PATH_SCRIPT: &str = r#"sets='^([[:space:]]*(export +)?PATH=)("?[-/:._[:alnum:]]+"?)$'
! grep -Eqs "$sets" /etc/profile || sed -Ei "s#$sets#\1\${PATH:-\3}#" /etc/profile"#;

/// How a command runs unless it says otherwise.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RunAs {
    /// Null is root.
    pub user: Option<String>,
    /// Null is the user's home.
    pub workdir: Option<String>,
}

/// The commit that a prebuild or an environment is of.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Source {
    /// The id of its repository, if that is registered.
    pub repository: Option<String>,
    pub url: String,
    pub commit: String,
    /// The branch that is checked out.
    pub branch: Option<String>,
    pub pull_request: Option<u64>,
    /// False if the commit may be from a fork or a bot. Then it gets no secret and no credential.
    pub trusted: bool,
}
