//! Templates: a root filesystem, and the kernel and initramfs that boot it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mayfly_store::{Digest, Store};
use mayfly_types::DEFAULT_TEMPLATE;

use crate::host::{Host, blocking};

pub struct Template {
    pub name: String,
    pub aliases: Vec<String>,
    /// Of the root, the kernel and the initramfs.
    pub digests: [Digest; 3],
    pub root: PathBuf,
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    is_sealed: bool,
}

/// The order of `Template::digests`.
const FILES: [&str; 3] = ["base.erofs", "kernel", "initramfs"];
/// Lists their digests, in a directory that dm-verity or the like keeps from changing. Its files are used where they are.
const SEAL: &str = "digests.json";

impl Template {
    /// Its files, if they are in the store.
    pub fn stored(&self) -> Option<[Digest; 3]> {
        (!self.is_sealed).then_some(self.digests)
    }
}

/// For a guest's directory that is about to become read-only. Blocks.
pub fn seal_guest(directory: &Path) -> Result<()> {
    let digests = FILES.iter().map(|name| Store::digest(&directory.join(name))).collect::<Result<Vec<_>, _>>()?;
    Ok(std::fs::write(directory.join(SEAL), serde_json::to_vec(&digests)?)?)
}

fn guest_directory(host: &Host) -> Result<PathBuf> {
    match &host.config.guest_dir {
        Some(directory) => Ok(directory.clone()),
        None => Ok(std::env::current_exe().context("cannot find this program's path")?.with_file_name("guest")),
    }
}

/// Importing is slow and also repairs, so it happens only if the store cannot supply the file.
fn take_in(store: &Store, source: &Path) -> Result<(Digest, PathBuf)> {
    ensure!(source.is_file(), "the guest's {source:?} is missing: run `./dev build`, or set `guest_dir`");
    let digest = Store::digest(source)?;
    if let Ok(path) = store.size(&[digest]).and_then(|_| store.unpack(digest)) {
        return Ok((digest, path));
    }
    tracing::info!("adding {} to the store", source.display());
    let digest = store.import(source)?;
    Ok((digest, store.unpack(digest)?))
}

/// The template that ships with the supervisor.
pub async fn base(host: &Host) -> Result<Arc<Template>> {
    let aliases = host.config.aliases()?;
    for (alias, target) in &aliases {
        ensure!(*target == DEFAULT_TEMPLATE, "`template_alias` {alias:?} names {target:?}, which is no template");
    }
    let aliases = aliases.into_keys().map(str::to_owned).collect();
    let (store, directory) = (host.store.clone(), guest_directory(host)?);
    blocking(move || {
        let seal = directory.join(SEAL);
        let sealed: Option<[Digest; 3]> =
            seal.exists().then(|| anyhow::Ok(serde_json::from_slice(&std::fs::read(&seal)?)?)).transpose()?;
        let file = |index: usize| match (sealed, directory.join(FILES[index])) {
            (Some(digests), path) => Ok((digests[index], path)),
            (None, path) => take_in(&store, &path),
        };
        let (kernel, initramfs, root) = (file(1)?, file(2)?, file(0)?);
        let (digests, is_sealed) = ([root.0, kernel.0, initramfs.0], sealed.is_some());
        let (name, root, kernel, initramfs) = (DEFAULT_TEMPLATE.into(), root.1, kernel.1, initramfs.1);
        anyhow::Ok(Arc::new(Template { name, aliases, digests, root, kernel, initramfs, is_sealed }))
    })
    .await
}
