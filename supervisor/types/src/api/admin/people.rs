//! People, what they own, and with whom they share it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::api::admin::tenancy::{Quota, Role};
use crate::base::error::{Error, Result};
use crate::base::id::OrgId;
use crate::base::limits;

/// In a list of people to share with, this stands for the whole organization.
pub const EVERYBODY: &str = "*";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Person {
    pub id: String,
    pub org: OrgId,
    /// It is the `owner` of their things, and never changes.
    pub name: String,
    pub role: Role,
    /// What they may hold at once. For a developer, a null is the organization's `developer_quota`.
    pub quota: Quota,
    pub created_at: Timestamp,
    pub removed_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreatePerson {
    /// A user name or an email address. The name of somebody who was removed brings them back, with their things.
    pub name: String,
    /// `developer` by default.
    pub role: Option<Role>,
    pub quota: Option<Quota>,
    /// For an operator: the name or id of another organization.
    pub org: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ChangePerson {
    pub role: Option<Role>,
    /// Replaces the whole quota.
    pub quota: Option<Quota>,
}

/// Something that has an owner.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Owned {
    /// `sandbox`, `snapshot`, `volume`, `database`, `template`, `repository`, `connection`, `run`, `file`, `workflow` or
    /// `schedule`.
    pub kind: String,
    pub id: String,
    pub name: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Removal {
    pub person: Person,
    /// What they still own. Nothing of it is deleted.
    pub left: Vec<Owned>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Shares {
    /// People's names, or `*` for the whole organization.
    pub people: Vec<String>,
}

/// What can be shared.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum SharedKind {
    Sandbox,
    Snapshot,
    Volume,
    Connection,
    Database,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct OfKind {
    /// It is needed only if things of two kinds have the name.
    #[param(inline)]
    pub kind: Option<SharedKind>,
}

/// The id and the owner of something that can be shared.
#[derive(Debug, Clone, PartialEq)]
pub struct Shareable {
    pub id: String,
    pub owner: String,
}

/// Checks a person's name. It has no space, so it is never the owner's name of a developer's key without a person.
pub fn check_person_name(name: &str) -> Result<()> {
    limits::filled("name", name, limits::NAME_BYTES)?;
    let is_allowed = |letter: char| letter.is_alphanumeric() || "@._+-'".contains(letter);
    if name.eq_ignore_ascii_case(OrgId::system().as_str()) {
        return Err(Error::invalid(format!(
            "{name:?} is the owner of what is built in, and cannot be a person's name"
        )));
    }
    if !name.starts_with(char::is_alphanumeric) || !name.chars().all(is_allowed) {
        let rule = "must begin with a letter or a digit, and may have only those and @ . _ + - '";
        return Err(Error::invalid(format!("the person's name {name:?} {rule}")));
    }
    Ok(())
}
