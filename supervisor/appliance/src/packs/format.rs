//! A pack's file: a signed archive of one `image`, which is a filesystem followed by its dm-verity hashes.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mayfly_types::appliance::{PACKED_TEMPLATES, Version, pack_file_name};
use serde::Deserialize;

use crate::system::part::Part;
use crate::system::signed_archive::{SignedArchive, Verify};

const FORMAT: u32 = 1;
/// Two empty blocks end a tar file.
const END_OF_ARCHIVE: [u8; 1024] = [0; 1024];
/// A pack has this name until all of it has been checked.
const PARTIAL: &str = "partial";

/// Describes a pack. A later version may add fields.
#[derive(Deserialize)]
pub struct Manifest {
    pub template: String,
    pub version: Version,
    pub root_hash: String,
    /// Where the hashes begin in the image.
    pub hash_offset: u64,
    pub image: Part,
}

/// A pack that has been read to its end, and is what was signed.
pub struct Pack {
    pub manifest: Manifest,
    /// Where the image begins in the pack.
    pub image_offset: u64,
}

/// Checks a whole pack. `admit` may refuse it before its image is read.
pub fn check<E: From<anyhow::Error>>(
    source: impl Read,
    verify: Verify,
    admit: impl FnOnce(&Manifest) -> Result<(), E>,
) -> Result<Pack, E> {
    let mut archive = tar::Archive::new(source);
    let mut archive = SignedArchive::open(&mut archive, "pack")?;
    let manifest: Manifest = archive.manifest(FORMAT, verify)?;
    require_known(&manifest.template)?;
    admit(&manifest)?;

    let image = archive.file("image")?;
    let image_offset = image.raw_file_position();
    manifest.image.copy(image, io::sink()).context("its `image`")?;
    Ok(Pack { manifest, image_offset })
}

pub fn require_known(template: &str) -> Result<()> {
    ensure!(
        PACKED_TEMPLATES.contains(&template),
        "this version takes packs of {}, and not of {template:.64?}",
        PACKED_TEMPLATES.join(", ")
    );
    Ok(())
}

/// Checks a pack as it arrives, and then keeps it in `directory` in place of any other of its template.
pub fn receive<E: From<anyhow::Error>>(
    source: impl Read,
    directory: &Path,
    verify: Verify,
    admit: impl FnOnce(&Manifest) -> Result<(), E>,
) -> Result<Pack, E> {
    let unwritable = || format!("cannot write to {}", directory.display());
    let partial = create_partial(directory).with_context(unwritable)?;
    let mut copy = BufWriter::with_capacity(1 << 18, partial.as_file());
    let pack = check(Tee { source, copy: &mut copy }, verify, admit)?;
    copy.write_all(&END_OF_ARCHIVE).and_then(|()| copy.flush()).with_context(unwritable)?;
    drop(copy);

    partial.as_file().sync_all().with_context(unwritable)?;
    partial.persist(directory.join(pack_file_name(&pack.manifest.template))).with_context(unwritable)?;
    File::open(directory).and_then(|directory| directory.sync_all()).with_context(unwritable)?;
    Ok(pack)
}

fn create_partial(directory: &Path) -> Result<tempfile::NamedTempFile> {
    fs::create_dir_all(directory)?;
    remove_partial(directory)?;
    Ok(tempfile::Builder::new().prefix(PARTIAL).rand_bytes(0).tempfile_in(directory)?)
}

/// Removes what a power cut left of a pack that was arriving.
pub fn remove_partial(directory: &Path) -> Result<()> {
    crate::system::files::remove(directory.join(PARTIAL))
}

/// Writes all that is read from `source` to `copy`.
struct Tee<R, W> {
    source: R,
    copy: W,
}

impl<R: Read, W: Write> Read for Tee<R, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        self.copy.write_all(&buffer[..length])?;
        Ok(length)
    }
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::system::signed_archive::testing::{archive, by_copy};

    pub const IMAGE: &[u8; 512] = &[7; 512];

    pub fn pack(template: &str, version: &str) -> Vec<u8> {
        let manifest = json!({
            "format": 1, "template": template, "version": version, "root_hash": "ab", "hash_offset": 0, "image": Part::of(IMAGE),
        });
        archive(&manifest, &["image"], IMAGE)
    }

    fn receive_in(directory: &Path, pack: &[u8]) -> Result<Pack> {
        receive(pack, directory, by_copy, |_| Ok(()))
    }

    fn names_in(directory: &Path) -> Vec<String> {
        fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    proptest! {
        #[test]
        fn a_pack_that_is_cut_or_changed_leaves_the_one_before_and_nothing_else(at in 0..3072usize) {
            let directory = tempfile::tempdir().unwrap();
            receive_in(directory.path(), &pack("containers", "1")).unwrap();

            let mut newer = pack("containers", "2");
            prop_assert!(receive_in(directory.path(), &newer[..at]).is_err());
            newer[at | 512] ^= 1;
            prop_assert!(receive_in(directory.path(), &newer).is_err());

            prop_assert_eq!(names_in(directory.path()), ["containers.pack"]);
            let kept = fs::read(directory.path().join("containers.pack")).unwrap();
            let found = check(&kept[..], by_copy, |_| anyhow::Ok(())).unwrap();
            prop_assert_eq!(found.manifest.version.to_string(), "1");
            prop_assert_eq!(&kept[found.image_offset as usize..][..512], IMAGE);
        }
    }

    #[test]
    fn a_pack_of_an_unknown_template_and_an_update_bundle_are_refused() {
        let directory = tempfile::tempdir().unwrap();
        let refusal = |file: &[u8]| format!("{:#}", receive_in(directory.path(), file).err().unwrap());
        assert!(
            refusal(&pack("../../x", "1")).contains("takes packs of containers, code-interpreter, docker, postgresql")
        );
        assert!(refusal(&archive(&json!({"format": 1, "version": "2"}), &["verity"], IMAGE)).contains("it is no pack"));
        assert!(refusal(&archive(&json!({"format": 2}), &["image"], IMAGE)).contains("it has format 2"));
        assert!(names_in(directory.path()).is_empty());
    }
}
