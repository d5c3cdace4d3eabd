//! Files that are mostly holes.

use std::fs::File;
use std::io::{self, Read, Seek};

use rustix::fs::{SeekFrom, ioctl_ficlone, seek};
use rustix::io::Errno;

const PAGE: usize = 4096;

/// Where the first data at or after `from` is.
pub(crate) fn next_data(file: &File, from: u64) -> io::Result<Option<u64>> {
    match seek(file, SeekFrom::Data(from)) {
        Err(Errno::NXIO) => Ok(None),
        found => Ok(Some(found?)),
    }
}

/// The stretches of `bytes` between pages of zeros, each with its offset.
pub(crate) fn data_runs(bytes: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let is_zero = |page: &[u8]| *page == [0; PAGE][..page.len()];
    let mut at = 0;
    std::iter::from_fn(move || {
        let start = at + PAGE * bytes[at..].chunks(PAGE).position(|page| !is_zero(page))?;
        at = bytes[start..].chunks(PAGE).position(is_zero).map_or(bytes.len(), |pages| start + PAGE * pages);
        Some((start, &bytes[start..at]))
    })
}

/// Shares the blocks where the filesystem can, and otherwise copies all but the holes.
pub fn copy(mut source: &File, mut target: &File) -> io::Result<()> {
    if ioctl_ficlone(target, source).is_ok() {
        return Ok(());
    }
    target.set_len(source.metadata()?.len())?;
    let mut end = 0;
    while let Some(start) = next_data(source, end)? {
        end = seek(source, SeekFrom::Hole(start))?;
        source.seek(io::SeekFrom::Start(start))?;
        target.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut source.take(end - start), &mut target)?;
    }
    Ok(())
}
