//! The templates that ship with the supervisor: each a root filesystem, and the kernel and initramfs that boot it.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::join_all;
use mayfly_catalog::Writing;
use mayfly_chunks::{Digest, Hold, Image};
use mayfly_types::config::Config;
use mayfly_types::{
    ByteCount, CONTAINERS_TEMPLATE, DEFAULT_TEMPLATE, DOCKER_TEMPLATE, Error, INTERPRETER_TEMPLATE, OPTIONAL_TEMPLATES,
    OrgId, POSTGRESQL_TEMPLATE, Result, RunAs, Shape,
};
use mayfly_util::run_blocking;
use tokio::sync::{Mutex, OnceCell};

use crate::host::context::Host;
use crate::images::guest_files::{GuestFile, GuestFiles, guest_directory};
use crate::machine::recipe::Files;
use crate::model::boot_files::BootFiles;
use crate::model::record::Origin;

pub const NAMES: [&str; 5] =
    [DEFAULT_TEMPLATE, CONTAINERS_TEMPLATE, INTERPRETER_TEMPLATE, DOCKER_TEMPLATE, POSTGRESQL_TEMPLATE];
/// No organization's template can have one of these names.
pub const RESERVED: [&str; 2] = [DEFAULT_TEMPLATE, CONTAINERS_TEMPLATE];
/// The name by which E2B's clients ask for the code interpreter.
const INTERPRETER_ALIAS: &str = "code-interpreter-v1";

/// A built-in template whose files have been opened.
pub struct Template {
    pub name: &'static str,
    pub digests: BootFiles<Digest>,
    images: BootFiles<Image>,
    is_stored: bool,
}

impl Template {
    /// Gives the template's files if they are always in the store.
    pub fn stored(&self) -> Option<BootFiles<Digest>> {
        self.is_stored.then_some(self.digests)
    }

    /// Gives the files that boot the template with an empty disk.
    pub fn files(&self) -> Files {
        Files { boot: self.images.clone(), disk: None, resume: None, copies: Vec::new(), drives: Vec::new() }
    }

    fn image_of(&self, file: Digest) -> Option<Image> {
        let index = self.digests.into_array().iter().position(|own| *own == file)?;
        self.images.clone().into_array().into_iter().nth(index)
    }
}

/// A template other than the default. Its root is large and often unused, so it is read only once it is wanted.
struct LazyTemplate {
    name: &'static str,
    root: GuestFile,
    opened: OnceCell<Arc<Template>>,
}

impl LazyTemplate {
    fn new(name: &'static str) -> Self {
        Self { name, root: GuestFile::OptionalRoot(name), opened: OnceCell::new() }
    }
}

/// All the built-in templates.
pub struct BuiltIn {
    /// The default template. The others share its kernel and initramfs.
    pub base: Arc<Template>,
    /// The name of the template that each alias stands for.
    pub aliases: BTreeMap<String, String>,
    others: [LazyTemplate; OPTIONAL_TEMPLATES.len()],
    files: GuestFiles,
    /// This is held while boot files are added to the store, so that each is imported once.
    importing: Mutex<()>,
}

/// Holds a guest's boot files in the store until it is dropped.
pub struct KeptBootFiles {
    system: Writing,
    own: Hold,
}

impl BuiltIn {
    /// Opens the default template. This must come before any collection of the store.
    pub async fn open(host: &Host) -> Result<Arc<Self>> {
        let aliases = aliases(&host.config)?;
        let hold = host.catalog.store.hold(&OrgId::system());
        let directory = guest_directory(host.config.guest_dir.clone())?;

        let built_in = run_blocking(move || {
            let files = GuestFiles::open(directory);
            let base = Arc::new(open_base(&files, &hold)?);
            let others = OPTIONAL_TEMPLATES.map(LazyTemplate::new);
            Ok::<_, Error>(Self { base, aliases, others, files, importing: Mutex::default() })
        })
        .await?;

        host.template_files.get_or_init(|| match built_in.base.stored() {
            Some(files) => files.into_array().into(),
            None => Vec::new(),
        });
        Ok(Arc::new(built_in))
    }

    /// Finds a template by its name or an alias, and reads it if it has not been read.
    pub async fn find(&self, name: &str) -> Result<Option<Arc<Template>>> {
        let name = self.aliases.get(name).map_or(name, String::as_str);
        if name == DEFAULT_TEMPLATE {
            return Ok(Some(self.base.clone()));
        }
        match self.others.iter().find(|other| other.name == name) {
            Some(other) => Ok(Some(self.read(other).await?)),
            None => Ok(None),
        }
    }

    /// Reads every template that the host has, unless it has been read. One that cannot be read spoils no other.
    pub async fn read_all(&self) {
        let present = self.others.iter().filter(|other| self.files.has(other.root));
        for outcome in join_all(present.map(|other| self.read(other))).await {
            if let Err(error) = outcome {
                tracing::warn!("{error}");
            }
        }
    }

    async fn read(&self, lazy: &LazyTemplate) -> Result<Arc<Template>> {
        let open = || async {
            let files = self.files.clone();
            let file = lazy.root;
            let root = run_blocking(move || files.open_in_place(file)).await?;
            Ok::<_, Error>(Arc::new(Template {
                name: lazy.name,
                digests: BootFiles { root: root.digest, ..self.base.digests },
                images: BootFiles { root: root.image, ..self.base.images.clone() },
                is_stored: false,
            }))
        };
        lazy.opened.get_or_try_init(open).await.cloned()
    }

    /// Gives the names of the templates whose roots the host has now.
    pub fn present(&self) -> Vec<&'static str> {
        let others = self.others.iter().filter(|other| self.files.has(other.root));
        std::iter::once(self.base.name).chain(others.map(|other| other.name)).collect()
    }

    /// Gives the templates that have been read.
    pub fn known(&self) -> impl Iterator<Item = &Arc<Template>> {
        std::iter::once(&self.base).chain(self.known_others())
    }

    fn known_others(&self) -> impl Iterator<Item = &Arc<Template>> {
        self.others.iter().filter_map(|other| other.opened.get())
    }

    /// Gives a template as the API shows it.
    pub fn describe(&self, template: &Template) -> mayfly_types::Template {
        let aliases = self.aliases.iter().filter(|(_, target)| *target == template.name);
        mayfly_types::Template {
            name: template.name.into(),
            aliases: aliases.map(|(alias, _)| alias.clone()).collect(),
            digest: format!("sha256:{}", template.digests.root),
            tags: Default::default(),
            owner: OrgId::system().to_string(),
            expires_at: None,
            defaults: Shape::of_built_in(template.name),
            run_as: RunAs::default(),
            is_global: true,
            size_bytes: ByteCount(0),
            created_at: None,
            last_used_at: None,
            image_config: None,
        }
    }

    /// Gives a file from a template that has it, or else unpacks and verifies it from `hold`. This blocks.
    pub(super) fn image(&self, hold: &Hold, file: Digest) -> mayfly_chunks::Result<Image> {
        match self.image_of(file) {
            Some(image) => Ok(image),
            None => hold.image(file),
        }
    }

    /// Gives the most room that [`Self::image`] can take for these files.
    pub(super) fn room_to_unpack(&self, hold: &Hold, files: &[Digest]) -> mayfly_chunks::Result<ByteCount> {
        let mut needed = ByteCount(0);
        for file in files.iter().filter(|file| self.image_of(**file).is_none()) {
            needed.0 += hold.room_to_unpack(*file)?.0;
        }
        Ok(needed)
    }

    fn image_of(&self, file: Digest) -> Option<Image> {
        self.known().find_map(|template| template.image_of(file))
    }

    /// Tells whether a guest on this root is sure to have its boot files in the store.
    pub(super) fn is_stored(&self, root: Digest) -> bool {
        self.base.is_stored && self.known_others().all(|other| other.digests.root != root)
    }

    /// Sees to it that the store has the files that a guest of `org` runs on. An upgrade replaces those outside it.
    pub async fn keep(&self, host: &Host, org: &OrgId, origin: &Origin) -> Result<KeptBootFiles> {
        let system = host.catalog.writing(&OrgId::system());
        let own = host.catalog.store.hold(org);
        let kept = KeptBootFiles { system, own };
        if origin.is_stored {
            return Ok(kept);
        }

        let _importing = self.importing.lock().await;
        let files = origin.boot.into_array();
        host.catalog.pin_unnamed(&kept.system.hold, &files).await;
        host.catalog.pin_unnamed(&kept.own, &files).await;
        if self.image_of(origin.boot.root).is_none() && !kept.own.has(origin.boot.root) {
            self.read_all().await;
        }

        let sources = files.map(|file| self.image_of(file));
        run_blocking(move || {
            for (file, source) in files.into_iter().zip(sources) {
                kept.import_if_missing(file, source)?;
            }
            Ok::<_, Error>(kept)
        })
        .await
    }
}

impl KeptBootFiles {
    fn import_if_missing(&self, file: Digest, source: Option<Image>) -> Result<()> {
        if self.own.size(&[file]).is_ok() {
            return Ok(());
        }
        let source = source.ok_or_else(|| Error::internal("the files that it was started from are gone"))?;
        self.system.hold.import(&source.path)?;
        Ok(())
    }
}

/// Gives the aliases that every host has, and those that the settings add.
fn aliases(config: &Config) -> Result<BTreeMap<String, String>> {
    let mut aliases = BTreeMap::from([(INTERPRETER_ALIAS.to_owned(), INTERPRETER_TEMPLATE.to_owned())]);
    for (alias, target) in config.aliases()? {
        if !NAMES.contains(&target) {
            return Err(Error::invalid(format!("`template_alias` {alias:?} names {target:?}, which is no template")));
        }
        aliases.insert(alias.into(), target.into());
    }
    Ok(aliases)
}

/// Opens the files of the default template. This blocks.
fn open_base(files: &GuestFiles, hold: &Hold) -> Result<Template> {
    let kernel = files.take_in(hold, GuestFile::Kernel)?;
    let initramfs = files.take_in(hold, GuestFile::Initramfs)?;
    let root = files.take_in(hold, GuestFile::BaseRoot)?;
    Ok(Template {
        name: DEFAULT_TEMPLATE,
        digests: BootFiles { root: root.digest, kernel: kernel.digest, initramfs: initramfs.digest },
        images: BootFiles { root: root.image, kernel: kernel.image, initramfs: initramfs.image },
        is_stored: !files.is_sealed(),
    })
}
