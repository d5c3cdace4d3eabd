//! A volume's file: a sparse file that holds an ext4 filesystem. The host formats it, and never mounts it.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use async_trait::async_trait;
use mayfly_ledger::resource::{Gone, Kind, Resource};
use mayfly_types::{ByteCount, Mib, Ownership};
use mayfly_util::{allocated_bytes, blocking};

use crate::model::item::{Class, Item};
use crate::model::kind;

pub const DIRECTORY: &str = "volumes";

pub fn path(data: &Path, id: &str) -> PathBuf {
    data.join(DIRECTORY).join(id)
}

/// Sets `held` of a volume to what it holds now. A volume whose file is missing holds nothing, and the audit says so.
pub fn measured(data: &Path, mut item: Item) -> Item {
    if item.class == Class::Volume {
        item.held = ByteCount(fs::metadata(path(data, &item.id)).map_or(0, |found| allocated_bytes(&found)));
    }
    item
}

/// Flushes a new file, and its name.
pub fn make_durable(path: &Path, file: &File) -> std::io::Result<()> {
    file.sync_all()?;
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

/// Makes an empty filesystem. Without an owner, its top directory is root's, and open to everybody. It is not
/// sticky, since root could then not follow a user's links in it.
pub fn format(path: &Path, file: &File, size: Mib, ownership: Option<Ownership>) -> anyhow::Result<()> {
    file.set_len(size.bytes().0)?;
    let Ownership { uid, gid } = ownership.unwrap_or(Ownership { uid: 0, gid: 0 });
    let mut mkfs = Command::new("mkfs.ext4");
    mkfs.args(["-q", "-F", "-b", "4096", "-I", "256", "-i", "16384", "-m", "0"]);
    mkfs.args(["-E", &format!("assume_storage_prezeroed=1,root_owner={uid}:{gid}"), "-O", "^resize_inode,meta_bg"]);
    run(mkfs.arg(path))?;

    // `git clone` and `initdb` refuse a directory that has anything in it.
    edit(path, "rmdir lost+found")?;
    if ownership.is_none() {
        edit(path, "set_inode_field / mode 040777")?;
    }
    Ok(())
}

/// Changes a filesystem that no guest has had yet.
fn edit(path: &Path, request: &str) -> anyhow::Result<()> {
    let errors = run(Command::new("debugfs").args(["-w", "-R", request]).arg(path))?;
    // It exits with 0 whatever has failed, and its first line is its version.
    let errors: Vec<_> = errors.lines().skip(1).collect();
    ensure!(errors.is_empty(), "debugfs failed: {}", errors.join("; "));
    Ok(())
}

/// Runs a program of e2fsprogs, and gives its standard error.
fn run(command: &mut Command) -> anyhow::Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run `{program}`: is e2fsprogs installed?"))?;
    let errors = String::from_utf8_lossy(&output.stderr).into_owned();
    ensure!(output.status.success(), "{program} failed: {}", errors.trim());
    Ok(errors)
}

/// The resource kind for the files of the volumes in a data directory.
pub struct VolumeFiles(pub PathBuf);

#[async_trait]
impl Kind for VolumeFiles {
    fn name(&self) -> &'static str {
        kind::VOLUME
    }

    async fn release(&self, resource: &Resource) -> anyhow::Result<Gone> {
        let own = path(&self.0, &resource.name);
        blocking(move || {
            let gone = match fs::remove_file(&own) {
                Err(error) if error.kind() == ErrorKind::NotFound => Gone::AlreadyAbsent,
                removed => removed.map(|()| Gone::Released).with_context(|| format!("cannot remove {own:?}"))?,
            };
            File::open(own.parent().unwrap_or(&own))?.sync_all().context("cannot make the removal durable")?;
            ensure!(!fs::exists(&own)?, "{own:?} is still there after its removal");
            Ok(gone)
        })
        .await
    }

    async fn observe(&self) -> anyhow::Result<Vec<Resource>> {
        let directory = self.0.join(DIRECTORY);
        let found = |entry: std::io::Result<fs::DirEntry>| {
            Ok(Resource::new(kind::VOLUME, entry?.file_name().to_string_lossy()))
        };
        blocking(move || fs::read_dir(directory)?.map(found).collect::<std::io::Result<_>>()).await
    }
}
