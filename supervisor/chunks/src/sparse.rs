//! Files that are mostly holes.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, ioctl_ficlone, seek};
use rustix::io::Errno;

use crate::CHUNK_BYTES;

const PAGE: usize = 4096;

/// Where the first data at or after `from` is.
fn next_data(file: &File, from: u64) -> io::Result<Option<u64>> {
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

/// Each chunk of the first `size` bytes that is not all zeros, with its offset.
pub fn pieces(file: &File, size: u64) -> impl Iterator<Item = io::Result<(u64, Vec<u8>)>> {
    let mut from = 0;
    let mut next = move || {
        while let Some(data) = next_data(file, from)?.filter(|data| *data < size) {
            let offset = data - data % CHUNK_BYTES;
            let mut bytes = vec![0; CHUNK_BYTES.min(size - offset) as usize];
            file.read_exact_at(&mut bytes, offset)?;
            from = offset + CHUNK_BYTES;
            if data_runs(&bytes).next().is_some() {
                return Ok(Some((offset, bytes)));
            }
        }
        Ok(None)
    };
    std::iter::from_fn(move || next().transpose())
}

/// Where the first `size` bytes are not holes.
pub fn extents(file: &File, size: u64) -> io::Result<Vec<Range<u64>>> {
    let mut extents = Vec::<Range<u64>>::new();
    while let Some(start) = next_data(file, extents.last().map_or(0, |last| last.end))?.filter(|start| *start < size) {
        extents.push(start..seek(file, SeekFrom::Hole(start))?.min(size));
    }
    Ok(extents)
}

/// Writes to a hole, and leaves it one where `bytes` has a page of zeros.
pub fn write(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    data_runs(bytes).try_for_each(|(at, run)| file.write_all_at(run, offset + at as u64))
}

/// Tells whether the filesystem could give `target` the very blocks of `source`.
pub fn share(source: &File, target: &File) -> bool {
    ioctl_ficlone(target, source).is_ok()
}

/// Shares the blocks where the filesystem can, and otherwise copies all but the holes.
pub fn copy(mut source: &File, mut target: &File) -> io::Result<()> {
    if share(source, target) {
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
