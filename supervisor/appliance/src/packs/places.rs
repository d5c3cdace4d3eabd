//! Where packs are kept: as files in a directory, or in a tar archive that follows the root in its partition.

use std::fs::File;
use std::io::{BufWriter, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mayfly_types::appliance::{PACKED_TEMPLATES, pack_file_name};

use crate::disk::data;
use crate::system::boot::{self, Boot};

const TAR_BLOCK_BYTES: u64 = 512;

/// The place of a pack that has not been checked.
#[derive(Clone)]
pub struct Place {
    /// The template that its name promises.
    pub template: &'static str,
    /// A file or a partition.
    pub path: PathBuf,
    pub offset: u64,
    pub bytes: u64,
}

impl Place {
    pub fn open(&self) -> Result<impl Read + use<>> {
        Ok(open_at(&self.path, self.offset)?.take(self.bytes))
    }
}

fn open_at(path: &Path, offset: u64) -> Result<File> {
    let mut file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    file.seek(SeekFrom::Start(offset))?;
    Ok(file)
}

/// The directory of the packs that an operator has added.
pub fn added_directory() -> PathBuf {
    data::kept("packs")
}

/// Lists the packs that came with the version that runs.
pub fn brought(boot: &Boot) -> Result<Vec<Place>> {
    match boot.medium {
        Some(_) => in_partition(Path::new(&boot.root), boot.root_bytes),
        None => in_directory(Path::new(boot::NETBOOT)),
    }
}

pub fn in_directory(directory: &Path) -> Result<Vec<Place>> {
    let mut places = Vec::new();
    for template in PACKED_TEMPLATES {
        let path = directory.join(pack_file_name(template));
        if path.exists() {
            places.push(Place { template, bytes: path.metadata()?.len(), path, offset: 0 });
        }
    }
    Ok(places)
}

/// Lists the packs in a root partition whose root has `root_bytes`.
pub fn in_partition(partition: &Path, root_bytes: u64) -> Result<Vec<Place>> {
    let mut places = Vec::new();
    let mut at = root_bytes;
    loop {
        // Each header is read on its own, since the tar library can seek only in an archive that starts its file.
        let mut archive = tar::Archive::new(open_at(partition, at)?);
        let entry = archive.entries()?.raw(true).next().transpose();
        let entry = entry.with_context(|| format!("the list of packs in {} is damaged", partition.display()))?;
        let Some(entry) = entry else { return Ok(places) };

        let is_its_name = |template: &&str| *entry.path_bytes() == *pack_file_name(template).as_bytes();
        if let Some(template) = PACKED_TEMPLATES.into_iter().find(is_its_name) {
            places.push(Place { template, path: partition.into(), offset: at + TAR_BLOCK_BYTES, bytes: entry.size() });
        }
        at += entry_bytes(entry.size());
    }
}

/// Gives the room that a file of this size takes in a tar archive.
fn entry_bytes(size: u64) -> u64 {
    TAR_BLOCK_BYTES + size.next_multiple_of(TAR_BLOCK_BYTES)
}

/// Writes packs into a root partition, after its root of `root_bytes`.
pub fn write_to_partition(partition: &Path, root_bytes: u64, packs: &[Place]) -> Result<()> {
    let mut file = File::options().write(true).open(partition)?;
    let room = file.seek(SeekFrom::End(0))?.saturating_sub(root_bytes);
    let entries: u64 = packs.iter().map(|pack| entry_bytes(pack.bytes)).sum();
    ensure!(entries + 2 * TAR_BLOCK_BYTES <= room, "the root and its packs do not fit in their partition");

    file.seek(SeekFrom::Start(root_bytes))?;
    let mut archive = tar::Builder::new(BufWriter::with_capacity(1 << 20, file));
    for pack in packs {
        let mut header = tar::Header::new_ustar();
        header.set_size(pack.bytes);
        archive.append_data(&mut header, pack_file_name(pack.template), pack.open()?)?;
    }
    let file = archive.into_inner()?.into_inner()?;
    Ok(file.sync_all()?)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use proptest::prelude::*;

    use super::*;

    fn contents(places: &[Place]) -> Vec<(&'static str, Vec<u8>)> {
        let read = |place: &Place| {
            let mut bytes = Vec::new();
            place.open().unwrap().read_to_end(&mut bytes).unwrap();
            bytes
        };
        places.iter().map(|place| (place.template, read(place))).collect()
    }

    proptest! {
        #[test]
        fn a_partition_gives_back_the_packs_that_fit_whatever_it_held_before(
            sizes in proptest::array::uniform2(proptest::option::of(0..2000usize)),
            root_bytes in 0..8192u64,
        ) {
            let directory = tempfile::tempdir().unwrap();
            for (template, size) in PACKED_TEMPLATES.into_iter().zip(sizes) {
                if let Some(size) = size {
                    fs::write(directory.path().join(pack_file_name(template)), vec![template.len() as u8; size]).unwrap();
                }
            }
            let packs = in_directory(directory.path()).unwrap();
            let partition = directory.path().join("partition");
            fs::write(&partition, [0xff; 8192]).unwrap();

            let written = write_to_partition(&partition, root_bytes, &packs);

            let after = fs::read(&partition).unwrap();
            prop_assert_eq!(after.len(), 8192);
            prop_assert!(after[..root_bytes as usize].iter().all(|byte| *byte == 0xff));
            match written {
                Ok(()) => prop_assert_eq!(contents(&in_partition(&partition, root_bytes).unwrap()), contents(&packs)),
                Err(error) => prop_assert!(root_bytes > 2048 && error.to_string().contains("do not fit")),
            }
        }
    }
}
