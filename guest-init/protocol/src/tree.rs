//! File calls on behalf of a user, which describe each file in full, and watches on directories.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A watch gives no more changes than this in one call.
pub const MAX_CHANGES: usize = 10_000;

/// The uid and gid of `user`. It owns what is made `Within` a directory, unless the call says otherwise.
pub const FIRST_USER: u32 = 1000;

/// Where a call's paths start. The call itself is always made as root.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    /// Relative paths and `~` start at this user's home, and what is made is theirs.
    Home(String),
    /// No path or link leads out of this directory, and every change is flushed before it is answered.
    Within(String),
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Attributes {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mode: Option<u32>,
}

/// What to do with a file. The reply is an `Entry`, unless the variant says otherwise.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Describe,
    /// The replies are an `Entry` for each file, with every directory just ahead of its contents, then `End`.
    List {
        depth: u32,
    },
    /// Data frames and `End` follow the `Entry`.
    Read,
    /// Writes a file in place. After `Done`, the host sends data frames and `End`, and then comes the `Entry`.
    Write {
        attributes: Attributes,
        metadata: BTreeMap<String, String>,
        replace: bool,
    },
    MakeDirectory {
        attributes: Attributes,
        parents: bool,
    },
    Move {
        to: String,
    },
    Change(Attributes),
    /// The reply is `Done`.
    Remove,
    /// The reply is `Done`. The watch belongs to guest-init, and outlives the session.
    Watch {
        id: String,
        recursive: bool,
        entries: bool,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub path: String,
    /// The permissions, with the bits of the file's type. A link is described by its target, unless it has none.
    pub mode: u32,
    pub size: u64,
    pub uid: u32,
    pub gid: u32,
    pub owner: String,
    pub group: String,
    /// The times of the last access, modification and change, in Unix milliseconds.
    pub times: [i64; 3],
    /// Where the file leads, if it is a link.
    pub target: Option<String>,
    pub metadata: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Happening {
    Create,
    Write,
    Remove,
    /// The file was moved away. Its new name is reported as created.
    Rename,
    Chmod,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Noticed {
    /// The file's path from the watched directory.
    pub name: String,
    pub what: Happening,
    pub entry: Option<Entry>,
}
