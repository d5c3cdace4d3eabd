//! A volume's file: a sparse file that holds an ext4 filesystem. The host formats it, and never mounts it.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use async_trait::async_trait;
use mayfly_ledger::resource::{Gone, Kind, Resource};
use mayfly_types::{ByteCount, Mib};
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

pub fn format(path: &Path, file: &File, size: Mib, uid: u32) -> anyhow::Result<()> {
    file.set_len(size.bytes().0)?;
    let output = std::process::Command::new("mkfs.ext4")
        .args(["-q", "-F", "-b", "4096", "-I", "256", "-i", "16384", "-m", "0"])
        .args(["-E", &format!("assume_storage_prezeroed=1,root_owner={uid}:{uid}"), "-O", "^resize_inode,meta_bg"])
        .arg(path)
        .output()
        .context("cannot run `mkfs.ext4`: is e2fsprogs installed?")?;
    ensure!(output.status.success(), "mkfs.ext4 failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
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
