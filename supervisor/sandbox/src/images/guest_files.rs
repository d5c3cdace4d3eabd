//! The directory of guest files that ships with the supervisor: a kernel, an initramfs and the built-in roots.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Context;
use mayfly_chunks::{Digest, Hold, Image, Store};
use mayfly_types::{Code, Describe, Error, Result};

/// Lists the files' digests, in a directory that dm-verity or the like keeps from changing.
const SEAL: &str = "digests.json";

/// A file in the directory. The variants are in the order in which the seal lists them.
#[derive(Clone, Copy)]
pub enum GuestFile {
    BaseRoot,
    Kernel,
    Initramfs,
    ContainersRoot,
    InterpreterRoot,
}

impl GuestFile {
    const ALL: [Self; 5] = [Self::BaseRoot, Self::Kernel, Self::Initramfs, Self::ContainersRoot, Self::InterpreterRoot];

    fn name(self) -> &'static str {
        match self {
            Self::BaseRoot => "base.erofs",
            Self::Kernel => "kernel",
            Self::Initramfs => "initramfs",
            Self::ContainersRoot => "containers.erofs",
            Self::InterpreterRoot => "code-interpreter.erofs",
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
    /// The digests in the seal, or none if there is no seal.
    sealed: Vec<Digest>,
}

impl GuestFiles {
    pub fn open(directory: PathBuf) -> Result<Self> {
        let seal = directory.join(SEAL);
        let mut sealed = Vec::new();
        if seal.exists() {
            sealed = serde_json::from_slice(&std::fs::read(&seal)?).map_err(Error::internal)?;
        }
        Ok(Self { directory, sealed })
    }

    pub fn is_sealed(&self) -> bool {
        !self.sealed.is_empty()
    }

    /// Gives a file from the store, and adds it there first if need be. A sealed file is used where it is.
    pub fn take_in(&self, hold: &Hold, file: GuestFile) -> Result<OpenedFile> {
        let path = self.directory.join(file.name());
        if let Some(digest) = self.sealed_digest(file) {
            return Ok(OpenedFile { digest, image: Image::outside(path) });
        }

        // Importing is slow and also repairs, so it happens only if the store cannot supply the file.
        require_file(&path)?;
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
        require_file(&path)?;

        let image = Image::pinned(File::open(&path).describe_with(|| format!("cannot open {path:?}"))?);
        let digest = match self.sealed_digest(file) {
            Some(digest) => digest,
            None => Store::digest(&image.path)?,
        };
        Ok(OpenedFile { digest, image })
    }

    fn sealed_digest(&self, file: GuestFile) -> Option<Digest> {
        self.sealed.get(file as usize).copied()
    }
}

fn require_file(path: &Path) -> Result<()> {
    if path.is_file() {
        return Ok(());
    }
    let message = format!("the guest's {path:?} is missing: run `mayflyd build-guest`, or set `guest_dir`");
    Err(Code::Unsupported.with(message))
}

/// Lists the digests of the files in a guest directory that is about to become read-only. This blocks.
pub fn seal_guest(directory: &Path) -> anyhow::Result<()> {
    let mut digests = Vec::new();
    for file in GuestFile::ALL {
        digests.push(Store::digest(&directory.join(file.name()))?);
    }
    std::fs::write(directory.join(SEAL), serde_json::to_vec(&digests)?)?;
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
    fn a_seal_lists_the_files_in_the_released_order() {
        let directory = tempfile::tempdir().unwrap();
        let mut digests = Vec::new();
        for name in ["base.erofs", "kernel", "initramfs", "containers.erofs", "code-interpreter.erofs"] {
            let path = directory.path().join(name);
            std::fs::write(&path, name).unwrap();
            digests.push(Store::digest(&path).unwrap());
        }

        seal_guest(directory.path()).unwrap();
        let files = GuestFiles::open(directory.path().into()).unwrap();

        assert_eq!(files.sealed, digests);
        assert_eq!(GuestFile::ALL.map(|file| files.sealed_digest(file).unwrap()), digests[..]);
    }

    #[test]
    fn a_missing_root_is_unsupported() {
        let directory = tempfile::tempdir().unwrap();
        let files = GuestFiles::open(directory.path().into()).unwrap();
        let error = files.open_in_place(GuestFile::ContainersRoot).err().unwrap();

        assert_eq!(error.code, Code::Unsupported);
    }
}
