//! Volumes, and how a sandbox has them.

use std::ops::RangeInclusive;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::base::error::{Error, Result};
use crate::base::id::SandboxId;
use crate::base::limits;
use crate::base::units::{ByteCount, Mib};
use crate::base::wire::{or_default, time_or_never};

/// Linux takes the highest number for no account at all.
const ACCOUNT_IDS: RangeInclusive<u64> = 0..=u32::MAX as u64 - 1;
/// The directories in which a volume would hide what guest-init and the kernel keep.
const RESERVED_PATHS: [&str; 4] = ["dev", "proc", "sys", "run"];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Volume {
    pub name: String,
    pub size_mb: Mib,
    /// What it really holds, and is billed for.
    pub held_bytes: ByteCount,
    /// Its one writer, or its readers.
    pub attached_to: Vec<SandboxId>,
    pub last_attached_at: Option<Timestamp>,
    pub created_at: Timestamp,
    pub owner: String,
    /// Null if it never expires, or if its time has not begun to run because it is attached.
    pub expires_at: Option<Timestamp>,
    /// In a fleet this is false, since a volume is on one host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub survives_host_loss: Option<bool>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateVolume {
    /// Letters, digits, `-`, `_` and `.`, beginning with a letter or digit.
    pub name: String,
    /// A clone has its original's size by default.
    pub size_mb: Option<Mib>,
    /// Makes it a clone of this volume as it is now.
    pub from_volume: Option<String>,
    /// The user that owns the top directory of an empty volume. By default that is root's, and anybody may write in it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uid: Option<u32>,
    /// The group of that directory. The same number as `uid` by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gid: Option<u32>,
    /// Who to ask about it. By default, the name of the key that made it.
    pub owner: Option<String>,
    /// Null or `never` keeps it until it is deleted. By default the organization's retention holds.
    #[serde(default, deserialize_with = "time_or_never", skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Option<Timestamp>>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ChangeVolume {
    /// It can only grow, and only while no sandbox has it or all that do are hibernated.
    pub size_mb: Option<Mib>,
    pub owner: Option<String>,
    /// Null or `never` keeps it until it is deleted.
    #[serde(default, deserialize_with = "time_or_never", skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Option<Timestamp>>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct VolumeFilter {
    /// The size of a page. Without it the list is complete.
    pub limit: Option<u64>,
    /// Starts after this name.
    pub after: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AttachVolume {
    pub name: String,
    /// A volume has one writer, or any number of readers.
    #[serde(default, deserialize_with = "or_default")]
    pub read_only: bool,
    /// Where it is mounted. `/mnt/NAME` by default.
    pub path: Option<String>,
    /// Gives the sandbox a writable copy of its own, which is destroyed with it. The volume stays unattached.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "std::ops::Not::not")]
    pub copy: bool,
}

/// A volume in a sandbox.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Mount {
    pub name: String,
    pub path: String,
    pub read_only: bool,
    pub size_mb: Mib,
    /// Whether it is the sandbox's own copy, by request or from a snapshot or a fork. That is destroyed with the sandbox.
    pub copy: bool,
}

pub fn check_volume_name(field: &str, name: &str) -> Result<()> {
    limits::filled(field, name, limits::NAME_BYTES)?;
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if !is_plain || !name.starts_with(|c: char| c.is_ascii_alphanumeric()) {
        let rule = "may have only letters, digits, `-`, `_` and `.`, and must begin with a letter or digit";
        return Err(Error::invalid(format!("`{field}` {rule}")));
    }
    Ok(())
}

/// The user and group that own a directory, by their numbers in the guest.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Ownership {
    pub uid: u32,
    pub gid: u32,
}

impl CreateVolume {
    /// Gives who is to own the top directory, if the request says.
    pub fn ownership(&self) -> Result<Option<Ownership>> {
        let Some(uid) = self.uid else {
            return if self.gid.is_some() { Err(Error::invalid("`gid` needs `uid`")) } else { Ok(None) };
        };
        if self.from_volume.is_some() {
            return Err(Error::invalid("`uid` is for an empty volume: a clone keeps the owners of its files"));
        }
        let gid = self.gid.unwrap_or(uid);
        limits::within("uid", uid.into(), ACCOUNT_IDS)?;
        limits::within("gid", gid.into(), ACCOUNT_IDS)?;
        Ok(Some(Ownership { uid, gid }))
    }
}

impl AttachVolume {
    /// Checks the name and the path. The mount's size is left at zero, for the caller to fill in.
    pub fn mount(&self) -> Result<Mount> {
        check_volume_name("volumes.name", &self.name)?;
        if self.copy && self.read_only {
            return Err(Error::invalid(format!("volume {:?} cannot be both `copy` and `read_only`", self.name)));
        }
        let path = self.path.clone().unwrap_or_else(|| format!("/mnt/{}", self.name));
        limits::path(&path)?;
        let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
        if parts.contains(&"..") || parts.first().is_none_or(|first| RESERVED_PATHS.contains(first)) {
            let rule = "it cannot be the root, have `..` in it, or be in /dev, /proc, /sys or /run";
            return Err(Error::invalid(format!("volume {:?} cannot be mounted at {path:?}: {rule}", self.name)));
        }
        let name = self.name.clone();
        let path = format!("/{}", parts.join("/"));
        Ok(Mount { name, path, read_only: self.read_only, size_mb: Mib(0), copy: self.copy })
    }
}

/// Checks that no volume is there twice, and that none hides another.
pub fn check_mounts(mounts: &[Mount]) -> Result<()> {
    limits::at_most("volumes", mounts.len(), limits::VOLUMES_PER_SANDBOX, "entries")?;
    for (index, later) in mounts.iter().enumerate() {
        for earlier in &mounts[..index] {
            check_mount_pair(earlier, later)?;
        }
    }
    Ok(())
}

fn check_mount_pair(earlier: &Mount, later: &Mount) -> Result<()> {
    let Mount { name, path, .. } = later;
    if !earlier.copy && earlier.name == *name {
        return Err(Error::invalid(format!("volume {name:?} is in `volumes` twice")));
    }
    let hides_earlier = format!("{}/", earlier.path).starts_with(&format!("{path}/"));
    if hides_earlier {
        let hidden = if earlier.copy { "the copy of volume" } else { "volume" };
        let other = &earlier.name;
        let why = format!("volume {name:?} at {path:?} would hide {hidden} {other:?}: give it another `path`");
        return Err(Error::invalid(why));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mount(name: &str, path: &str) -> Result<Mount> {
        AttachVolume { name: name.into(), path: Some(path.into()), ..AttachVolume::default() }.mount()
    }

    #[test]
    fn paths_have_one_spelling_and_hide_nothing() {
        assert_eq!(mount("a", "//data/./db/").unwrap().path, "/data/db");
        for path in ["/", "/.", "data", "/proc", "//run/x", "/data/../proc", ""] {
            assert!(mount("a", path).is_err(), "{path}");
        }
        assert!(["", "..", "a/b", "-a", "é"].iter().all(|name| mount(name, "/data").is_err()));
        let pair = |first, second| check_mounts(&[mount("a", first).unwrap(), mount("b", second).unwrap()]);
        assert!(pair("/data", "/data/db").is_ok() && pair("/data2", "/data").is_ok());
        assert!(pair("/data/db", "/data").is_err() && pair("/data", "/data/").is_err());
    }

    #[test]
    fn an_unknown_field_is_named_and_null_is_not_absence() {
        let parse = serde_json::from_str::<ChangeVolume>;
        assert!(parse(r#"{"sise_mb": 1}"#).unwrap_err().to_string().contains("sise_mb"));
        let expiries = ["{}", r#"{"expires_at": null}"#, r#"{"expires_at": "never"}"#];
        assert_eq!(expiries.map(|text| parse(text).unwrap().expires_at), [None, Some(None), Some(None)]);
    }
}
