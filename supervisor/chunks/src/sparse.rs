//! Files that are mostly holes.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, ioctl_ficlone, seek};
use rustix::io::Errno;

pub const CHUNK_BYTES: u64 = 256 * 1024;
const PAGE: usize = 4096;

/// One chunk of a file.
pub struct Piece {
    pub offset: u64,
    pub bytes: Vec<u8>,
}

/// Finds the first data at or after `from`, and before `end`.
fn next_data(file: &File, from: u64, end: u64) -> io::Result<Option<u64>> {
    match seek(file, SeekFrom::Data(from)) {
        Ok(start) => Ok((start < end).then_some(start)),
        Err(Errno::NXIO) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

fn is_zero_page(page: &[u8]) -> bool {
    *page == [0; PAGE][..page.len()]
}

pub(crate) fn is_all_zeros(bytes: &[u8]) -> bool {
    bytes.chunks(PAGE).all(is_zero_page)
}

/// Gives the stretches of `bytes` between pages of zeros.
fn data_runs(bytes: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let zero_pages = bytes[end..].chunks(PAGE).position(|page| !is_zero_page(page))?;
        let start = end + PAGE * zero_pages;
        end = match bytes[start..].chunks(PAGE).position(is_zero_page) {
            Some(data_pages) => start + PAGE * data_pages,
            None => bytes.len(),
        };
        Some(start..end)
    })
}

/// Gives each chunk of the first `size` bytes that is not all zeros.
pub fn pieces(file: &File, size: u64) -> impl Iterator<Item = io::Result<Piece>> {
    let mut from = 0;
    let mut next = move || {
        while let Some(data) = next_data(file, from, size)? {
            let offset = data - data % CHUNK_BYTES;
            let mut bytes = vec![0; CHUNK_BYTES.min(size - offset) as usize];
            file.read_exact_at(&mut bytes, offset)?;
            from = offset + CHUNK_BYTES;
            if !is_all_zeros(&bytes) {
                return Ok(Some(Piece { offset, bytes }));
            }
        }
        Ok(None)
    };
    std::iter::from_fn(move || next().transpose())
}

/// Gives the ranges within the first `size` bytes that are not holes.
pub fn extents(file: &File, size: u64) -> io::Result<Vec<Range<u64>>> {
    let mut extents = Vec::new();
    let mut end = 0;
    while let Some(start) = next_data(file, end, size)? {
        end = seek(file, SeekFrom::Hole(start))?.min(size);
        extents.push(start..end);
    }
    Ok(extents)
}

/// Writes to a hole, and leaves it one where `bytes` has a page of zeros.
pub fn write(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    for run in data_runs(bytes) {
        let at = offset + run.start as u64;
        file.write_all_at(&bytes[run], at)?;
    }
    Ok(())
}

/// Asks the filesystem to give `target` the very blocks of `source`, and tells whether it could.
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
    while let Some(start) = next_data(source, end, u64::MAX)? {
        end = seek(source, SeekFrom::Hole(start))?;
        source.seek(io::SeekFrom::Start(start))?;
        target.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut source.take(end - start), &mut target)?;
    }
    Ok(())
}
