//! Templates: a root filesystem, and the kernel and initramfs that boot it, all held in the store.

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
        let file = |name| take_in(&store, &directory.join(name));
        let (kernel, initramfs, root) = (file("kernel")?, file("initramfs")?, file("base.erofs")?);
        let digests = [root.0, kernel.0, initramfs.0];
        let (name, root, kernel, initramfs) = (DEFAULT_TEMPLATE.into(), root.1, kernel.1, initramfs.1);
        anyhow::Ok(Arc::new(Template { name, aliases, digests, root, kernel, initramfs }))
    })
    .await
}
