//! The directory of guest files that ships with the supervisor: a kernel, an initramfs and the built-in roots.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Context;
use mayfly_chunks::{Digest, Hold, Image, Store};
use mayfly_types::{Code, Describe, Error, OPTIONAL_TEMPLATES, Result};

/// Gives the files' digests by their names, in a directory that dm-verity or the like keeps from changing.
const SEAL: &str = "digests.json";

type Seal = BTreeMap<String, Digest>;

/// A file in the directory.
#[derive(Clone, Copy)]
pub enum GuestFile {
    BaseRoot,
    Kernel,
    Initramfs,
    /// The root of this template, which a host may be without.
    OptionalRoot(&'static str),
}

impl GuestFile {
    fn all() -> impl Iterator<Item = Self> {
        [Self::BaseRoot, Self::Kernel, Self::Initramfs].into_iter().chain(OPTIONAL_TEMPLATES.map(Self::OptionalRoot))
    }

    fn name(self) -> String {
        match self {
            Self::BaseRoot => "base.erofs".into(),
            Self::Kernel => "kernel".into(),
            Self::Initramfs => "initramfs".into(),
            Self::OptionalRoot(template) => format!("{template}.erofs"),
        }
    }
}

/// A guest file that a VMM can be given.
pub struct OpenedFile {
    pub digest: Digest,
    pub image: Image,
}

/// Opens the files of the directory. All its methods block.
#[derive(Clone)]
pub struct GuestFiles {
    directory: PathBuf,
    is_sealed: bool,
}

impl GuestFiles {
    pub fn open(directory: PathBuf) -> Self {
        Self { is_sealed: directory.join(SEAL).exists(), directory }
    }

    pub fn is_sealed(&self) -> bool {
        self.is_sealed
    }

    pub fn has(&self, file: GuestFile) -> bool {
        self.directory.join(file.name()).is_file()
    }

    /// Gives a file from the store, and adds it there first if need be. A sealed file is used where it is.
    pub fn take_in(&self, hold: &Hold, file: GuestFile) -> Result<OpenedFile> {
        let path = self.directory.join(file.name());
        self.require(file)?;
        if let Some(digest) = self.sealed_digest(file)? {
            return Ok(OpenedFile { digest, image: Image::outside(path) });
        }

        // Importing is slow and also repairs, so it happens only if the store cannot supply the file.
        let digest = Store::digest(&path)?;
        if hold.size(&[digest]).is_ok()
            && let Ok(image) = hold.image(digest)
        {
            return Ok(OpenedFile { digest, image });
        }

        tracing::info!("adding {} to the store", path.display());
        let digest = hold.import(&path)?;
        Ok(OpenedFile { digest, image: hold.image(digest)? })
    }

    /// Opens a file where it is. The image keeps its contents even if an upgrade replaces the file.
    pub fn open_in_place(&self, file: GuestFile) -> Result<OpenedFile> {
        let path = self.directory.join(file.name());
        self.require(file)?;

        let image = Image::pinned(File::open(&path).describe_with(|| format!("cannot open {path:?}"))?);
        let digest = match self.sealed_digest(file)? {
            Some(digest) => digest,
            None => Store::digest(&image.path)?,
        };
        Ok(OpenedFile { digest, image })
    }

    /// In a sealed directory, a root that comes in a pack is a link into another one, which has its own seal.
    fn sealed_digest(&self, file: GuestFile) -> Result<Option<Digest>> {
        if !self.is_sealed {
            return Ok(None);
        }
        let path = self.directory.join(file.name()).canonicalize()?.with_file_name(SEAL);
        let json = std::fs::read(&path).describe_with(|| format!("cannot read {path:?}"))?;
        let seal: Seal = serde_json::from_slice(&json).map_err(Error::internal)?;
        Ok(seal.get(&file.name()).copied())
    }

    fn require(&self, file: GuestFile) -> Result<()> {
        if self.has(file) {
            return Ok(());
        }
        let path = self.directory.join(file.name());
        let missing = format!("the guest's {path:?} is missing: run `mayflyd build-guest`");
        let message = match file {
            GuestFile::OptionalRoot(template) if self.is_sealed => {
                format!("this host has no pack of the template {template}: add it with `mayfly host add-pack`")
            }
            GuestFile::OptionalRoot(template) => {
                format!("{missing}, or install the package mayfly-template-{template}")
            }
            _ => format!("{missing}, or set `guest_dir`"),
        };
        Err(Code::Unsupported.with(message))
    }
}

/// Lists the digests of the guest's files in a directory that is about to become read-only. This blocks.
pub fn seal_guest(directory: &Path) -> anyhow::Result<()> {
    let mut seal = Seal::new();
    for file in GuestFile::all() {
        let path = directory.join(file.name());
        if path.exists() {
            seal.insert(file.name(), Store::digest(&path)?);
        }
    }
    anyhow::ensure!(!seal.is_empty(), "{} has none of the guest's files", directory.display());
    std::fs::write(directory.join(SEAL), serde_json::to_vec(&seal)?)?;
    Ok(())
}

/// Gives the directory in which the guest's files are, or are to go.
///
/// By default that is beside the program, unless only an installed package has one.
pub fn guest_directory(configured: Option<PathBuf>) -> anyhow::Result<PathBuf> {
    if let Some(directory) = configured {
        return Ok(directory);
    }
    let program = std::env::current_exe().context("cannot find this program's path")?;
    let beside = program.with_file_name("guest");
    let installed = program.with_file_name("../lib/mayfly/guest");
    Ok(if !beside.exists() && installed.exists() { installed } else { beside })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_root_in_a_pack_is_found_once_the_pack_is_there_and_is_not_read() {
        let guest = tempfile::tempdir().unwrap();
        let pack = tempfile::tempdir().unwrap();
        let root = pack.path().join("containers.erofs");
        std::fs::write(guest.path().join("kernel"), "kernel").unwrap();
        std::os::unix::fs::symlink(&root, guest.path().join("containers.erofs")).unwrap();
        seal_guest(guest.path()).unwrap();
        let files = GuestFiles::open(guest.path().into());
        let error = files.open_in_place(GuestFile::OptionalRoot("containers")).err().unwrap();
        assert!(error.error.contains("mayfly host add-pack"), "{error}");

        std::fs::write(&root, "sealed").unwrap();
        let sealed = Store::digest(&root).unwrap();
        seal_guest(pack.path()).unwrap();
        std::fs::write(&root, "other").unwrap();

        assert_eq!(files.open_in_place(GuestFile::OptionalRoot("containers")).unwrap().digest, sealed);
    }

    #[test]
    fn a_missing_root_is_unsupported_and_names_its_package() {
        let directory = tempfile::tempdir().unwrap();
        let files = GuestFiles::open(directory.path().into());
        let error = files.open_in_place(GuestFile::OptionalRoot("containers")).err().unwrap();

        assert_eq!(error.code, Code::Unsupported);
        assert!(error.error.contains("mayfly-template-containers"), "{error}");
    }
}
