//! The templates that ship with the supervisor: each a root filesystem, and the kernel and initramfs that boot it.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use mayfly_catalog::Writing;
use mayfly_chunks::{Digest, Hold, Image, Store};
use mayfly_types::{CONTAINERS_TEMPLATE, Code, DEFAULT_TEMPLATE, INTERPRETER_TEMPLATE, OrgId};
use mayfly_util::blocking;
use tokio::sync::OnceCell;

use crate::host::context::Host;
use crate::machine::plan::Files;
use crate::db::sandboxes::Origin;

pub const NAMES: [&str; 3] = [DEFAULT_TEMPLATE, CONTAINERS_TEMPLATE, INTERPRETER_TEMPLATE];
/// No organization's template can have one of these names.
pub const RESERVED: [&str; 2] = [DEFAULT_TEMPLATE, CONTAINERS_TEMPLATE];
/// What E2B's clients ask for.
const INTERPRETER_ALIAS: &str = "code-interpreter-v1";
/// The first three are in the order of `Template::digests`.
const FILES: [&str; 5] = ["base.erofs", "kernel", "initramfs", "containers.erofs", "code-interpreter.erofs"];
/// The templates other than `base`, with their roots' places in `FILES`.
const OTHERS: [(&str, usize); 2] = [(CONTAINERS_TEMPLATE, 3), (INTERPRETER_TEMPLATE, 4)];
/// Lists their digests, in a directory that dm-verity or the like keeps from changing. Its files are used where they are.
const SEAL: &str = "digests.json";

pub struct Template {
    pub name: &'static str,
    /// Of the root, the kernel and the initramfs.
    pub digests: [Digest; 3],
    pub images: [Image; 3],
    is_stored: bool,
}

impl Template {
    /// Its files, if they are always in the store.
    pub fn stored(&self) -> Option<[Digest; 3]> {
        self.is_stored.then_some(self.digests)
    }

    /// For booting it with an empty disk.
    pub fn files(&self) -> Files {
        Files { boot: self.images.clone(), disk: None, resume: None, copies: Vec::new(), drives: Vec::new() }
    }

    fn image_of(&self, file: Digest) -> Option<Image> {
        self.digests.iter().position(|own| *own == file).map(|index| self.images[index].clone())
    }
}

pub struct BuiltIn {
    pub base: Arc<Template>,
    /// Their roots are large and often unused, so each is read only once it is wanted, and used where it is.
    others: [OnceCell<Arc<Template>>; OTHERS.len()],
    /// The template that each stands for.
    pub aliases: BTreeMap<String, String>,
    directory: PathBuf,
    /// Empty if there is no seal.
    sealed: Vec<Digest>,
    keeping: tokio::sync::Mutex<()>,
}

/// For a guest's directory that is about to become read-only. Blocks.
pub fn seal_guest(directory: &Path) -> Result<()> {
    let digests = FILES.iter().map(|name| Store::digest(&directory.join(name))).collect::<Result<Vec<_>, _>>()?;
    Ok(std::fs::write(directory.join(SEAL), serde_json::to_vec(&digests)?)?)
}

/// Where the guest's files are, or are to go. By default that is beside the program, unless only a package has some.
pub fn guest_directory(configured: Option<PathBuf>) -> Result<PathBuf> {
    if let Some(directory) = configured {
        return Ok(directory);
    }
    let program = std::env::current_exe().context("cannot find this program's path")?;
    let beside = program.with_file_name("guest");
    let installed = program.with_file_name("../lib/mayfly/guest");
    Ok(if !beside.exists() && installed.exists() { installed } else { beside })
}

fn require_file(source: &Path) -> Result<()> {
    let missing = || format!("the guest's {source:?} is missing: run `mayflyd build-guest`, or set `guest_dir`");
    ensure!(source.is_file(), Code::Unsupported.with(missing()));
    Ok(())
}

/// Importing is slow and also repairs, so it happens only if the store cannot supply the file.
fn take_in(hold: &Hold, source: &Path) -> Result<(Digest, Image)> {
    require_file(source)?;
    let digest = Store::digest(source)?;
    if let Ok(image) = hold.size(&[digest]).and_then(|_| hold.image(digest)) {
        return Ok((digest, image));
    }
    tracing::info!("adding {} to the store", source.display());
    let digest = hold.import(source)?;
    Ok((digest, hold.image(digest)?))
}

impl BuiltIn {
    /// This comes before any collection of the store.
    pub async fn open(host: &Host) -> Result<Arc<Self>> {
        let aliases = host.config.aliases()?;
        for (alias, target) in &aliases {
            ensure!(NAMES.contains(target), "`template_alias` {alias:?} names {target:?}, which is no template");
        }
        let aliases = [(INTERPRETER_ALIAS, INTERPRETER_TEMPLATE)].into_iter().chain(aliases);
        let aliases = aliases.map(|(alias, target)| (alias.into(), target.into())).collect();
        let hold = host.catalog.store.hold(&OrgId::system());
        let directory = guest_directory(host.config.guest_dir.clone())?;
        let built_in = blocking(move || {
            let seal = directory.join(SEAL);
            let sealed: Vec<Digest> =
                if seal.exists() { serde_json::from_slice(&std::fs::read(&seal)?)? } else { Vec::new() };
            let file = |index: usize| match (sealed.get(index), directory.join(FILES[index])) {
                (Some(digest), path) => Ok((*digest, Image::outside(path))),
                (None, path) => take_in(&hold, &path),
            };
            let kernel = file(1)?;
            let initramfs = file(2)?;
            let root = file(0)?;
            let digests = [root.0, kernel.0, initramfs.0];
            let images = [root.1, kernel.1, initramfs.1];
            let base = Arc::new(Template { name: DEFAULT_TEMPLATE, digests, images, is_stored: sealed.is_empty() });
            let (others, keeping) = Default::default();
            anyhow::Ok(Self { base, others, aliases, directory, sealed, keeping })
        })
        .await?;
        host.template_files.get_or_init(|| built_in.base.stored().map_or(Vec::new(), Vec::from));
        Ok(Arc::new(built_in))
    }

    async fn other(&self, index: usize) -> Result<Arc<Template>> {
        let (name, file) = OTHERS[index];
        let path = self.directory.join(FILES[file]);
        let sealed = self.sealed.get(file).copied();
        let read = move || {
            require_file(&path)?;
            let image = Image::pinned(File::open(&path).with_context(|| format!("cannot open {path:?}"))?);
            anyhow::Ok((sealed.map_or_else(|| Store::digest(&image.path), Ok)?, image))
        };
        let open = async || {
            let mut digests = self.base.digests;
            let mut images = self.base.images.clone();
            (digests[0], images[0]) = blocking(read).await?;
            anyhow::Ok(Arc::new(Template { name, digests, images, is_stored: false }))
        };
        self.others[index].get_or_try_init(open).await.cloned()
    }

    /// Makes `known` as complete as it can be. One that cannot be read spoils no other.
    pub async fn read_all(&self) {
        let outcomes = join_all((0..OTHERS.len()).map(|index| self.other(index))).await;
        outcomes.into_iter().filter_map(Result::err).for_each(|error| tracing::warn!("{error:#}"));
    }

    /// By its name or an alias.
    pub async fn find(&self, name: &str) -> Result<Option<Arc<Template>>> {
        let name = self.aliases.get(name).map_or(name, String::as_str);
        match OTHERS.iter().position(|(other, _)| *other == name) {
            Some(index) => self.other(index).await.map(Some),
            None => Ok((name == DEFAULT_TEMPLATE).then(|| self.base.clone())),
        }
    }

    /// Those that have been read.
    pub fn known(&self) -> impl Iterator<Item = &Arc<Template>> {
        [&self.base].into_iter().chain(self.others.iter().filter_map(OnceCell::get))
    }

    pub fn image_of(&self, file: Digest) -> Option<Image> {
        self.known().find_map(|template| template.image_of(file))
    }

    /// Whether a guest on this root is sure to have its files in the store.
    pub fn is_stored(&self, root: Digest) -> bool {
        self.base.is_stored && self.others.iter().filter_map(OnceCell::get).all(|other| other.digests[0] != root)
    }

    /// Sees to it that the store has the files that a guest of `org` runs on. An update replaces those outside it.
    pub async fn keep(&self, host: &Host, org: &OrgId, origin: &Origin) -> Result<(Writing, Hold)> {
        let system = host.catalog.writing(&OrgId::system());
        let own = host.catalog.store.hold(org);
        if origin.is_stored {
            return Ok((system, own));
        }
        let _alone = self.keeping.lock().await;
        for hold in [&*system.hold, &own] {
            host.catalog.pin_unnamed(hold, &origin.boot).await;
        }
        if self.image_of(origin.boot[0]).is_none() && !own.has(origin.boot[0]) {
            self.read_all().await;
        }
        let sources = origin.boot.map(|file| (file, self.image_of(file)));
        blocking(move || {
            for (_, source) in sources.into_iter().filter(|(file, _)| own.size(&[*file]).is_err()) {
                system.hold.import(&source.context("the files that it was started from are gone")?.path)?;
            }
            anyhow::Ok((system, own))
        })
        .await
    }
}
