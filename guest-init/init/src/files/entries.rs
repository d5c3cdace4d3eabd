//! A file's full description: its owners by name, and the metadata in its extended attributes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use mayfly_protocol::Entry;
use rustix::fs::{XattrFlags, fremovexattr, fsetxattr, getxattr, listxattr};

use crate::system::accounts::Names;

/// The prefix of the extended attributes that hold metadata. E2B's SDKs tell their users to look there.
const NAMESPACE: &str = "user.e2b.";
/// The most bytes of attributes that ext4 keeps for one file.
const MAX_ATTRIBUTES: usize = 4096;

/// Reads a file's metadata. A file that cannot have extended attributes has none.
fn metadata_of(path: &Path) -> BTreeMap<String, String> {
    let mut names = [0; MAX_ATTRIBUTES];
    let length = listxattr(path, &mut names).unwrap_or(0);
    let read = |name: &[u8]| {
        let mut value = [0; MAX_ATTRIBUTES];
        let key = str::from_utf8(name).ok()?.strip_prefix(NAMESPACE)?;
        let length = getxattr(path, name, &mut value).ok()?;
        Some((key.to_owned(), String::from_utf8_lossy(&value[..length]).into_owned()))
    };
    names[..length].split(|byte| *byte == 0).filter_map(read).collect()
}

pub fn replace_metadata(file: &File, path: &Path, metadata: &BTreeMap<String, String>) -> io::Result<()> {
    for key in metadata_of(path).keys() {
        fremovexattr(file, format!("{NAMESPACE}{key}"))?;
    }
    for (key, value) in metadata {
        fsetxattr(file, format!("{NAMESPACE}{key}"), value.as_bytes(), XattrFlags::empty())?;
    }
    Ok(())
}

/// Gives the file that a link leads to in the end, or the link's own text if it leads nowhere.
fn link_target(link: &Path) -> io::Result<PathBuf> {
    fs::canonicalize(link).or_else(|_| fs::read_link(link))
}

fn milliseconds(seconds: i64, nanoseconds: i64) -> i64 {
    seconds.saturating_mul(1000).saturating_add(nanoseconds / 1_000_000)
}

/// Describes a file. A link is described by its target, unless it has none.
pub fn describe(path: &Path, names: &Names) -> io::Result<Entry> {
    let own = fs::symlink_metadata(path)?;
    let target = if own.is_symlink() { Some(link_target(path)?) } else { None };
    let file = if own.is_symlink() { fs::metadata(path).unwrap_or(own) } else { own };
    let times = [
        milliseconds(file.atime(), file.atime_nsec()),
        milliseconds(file.mtime(), file.mtime_nsec()),
        milliseconds(file.ctime(), file.ctime_nsec()),
    ];
    Ok(Entry {
        path: path.to_string_lossy().into_owned(),
        mode: file.mode(),
        size: file.len(),
        uid: file.uid(),
        gid: file.gid(),
        owner: names.user(file.uid()),
        group: names.group(file.gid()),
        times,
        target: target.map(|target| target.to_string_lossy().into_owned()),
        metadata: metadata_of(path),
    })
}
