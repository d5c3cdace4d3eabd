//! The one container for exports, backups and packs: a `.tar.zst` of small entries.
//!
//! `mayfly.json` comes first and says what follows. `sha256` comes last, and is the digest of every name and content
//! before it. An entry is read into memory, within a limit, and its name is never used as a path.

use std::fs::File;
use std::io::{self, Read, Write};

use anyhow::{Context, Result, bail, ensure};
use mayfly_chunks::{CHUNK_BYTES, sparse};
use mayfly_types::{Code, Mib, SandboxId};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Contents, Environment};

const FORMAT: u32 = 1;
const HEADER: &str = "mayfly.json";
const TRAILER: &str = "sha256";
const MAX_HEADER_BYTES: u64 = 8 << 20;
/// More than the padding that any tar program adds.
const MAX_PADDING_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Header {
    /// `manifests/DIGEST` for each of its files, then `chunks/DIGEST` for each of their chunks.
    Snapshot { sandbox_id: SandboxId, contents: Box<Contents>, environment: Environment },
    /// The file `volume`.
    Volume { name: String, size_mb: Mib },
    /// `chunks/DIGEST`.
    Pack,
    /// The file `ledger`, the file `volumes/ID` for each volume, `store/SCOPE/…` as for a snapshot, then `end.json`.
    Backup,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    holds: T,
}

fn absorb(hash: &mut Sha256, name: &str, bytes: &[u8]) {
    hash.update(format!("{name} {}\n", bytes.len()));
    hash.update(bytes);
}

pub struct Writer<W: Write> {
    tar: tar::Builder<zstd::Encoder<'static, W>>,
    hash: Sha256,
}

impl<W: Write> Writer<W> {
    pub fn new(target: W, header: &Header) -> Result<Self> {
        let mut compressed = zstd::Encoder::new(target, 1)?;
        compressed.include_checksum(true)?;
        let mut writer = Self { tar: tar::Builder::new(compressed), hash: Sha256::new() };
        writer.add(HEADER, &serde_json::to_vec(&Versioned { format: FORMAT, holds: header })?).map(|()| writer)
    }

    pub fn add(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        absorb(&mut self.hash, name, bytes);
        let mut head = tar::Header::new_ustar();
        head.set_size(bytes.len() as u64);
        head.set_mode(0o600);
        Ok(self.tar.append_data(&mut head, name, bytes)?)
    }

    /// As `NAME/size`, then `NAME/OFFSET` for each chunk that is not all zeros.
    pub fn add_file(&mut self, name: &str, file: &File) -> Result<()> {
        let size = file.metadata()?.len();
        self.add(&format!("{name}/size"), size.to_string().as_bytes())?;
        sparse::pieces(file, size).try_for_each(|piece| {
            let (offset, bytes) = piece?;
            self.add(&format!("{name}/{offset}"), &bytes)
        })
    }

    pub fn finish(mut self) -> Result<W> {
        self.add(TRAILER, hex::encode(self.hash.clone().finalize()).as_bytes())?;
        let mut target = self.tar.into_inner()?.finish()?;
        target.flush().map(|()| target).map_err(Into::into)
    }
}

pub struct Entries<'a, 'b> {
    tar: tar::Entries<'a, Box<dyn Read + 'b>>,
    next: Option<(String, tar::Entry<'a, Box<dyn Read + 'b>>)>,
    hash: Sha256,
}

/// Succeeds only if `take` has had every entry, and the whole is as it was written.
pub fn read<T>(source: impl Read, take: impl FnOnce(Header, &mut Entries<'_, '_>) -> Result<T>) -> Result<T> {
    let mut archive = tar::Archive::new(Box::new(zstd::Decoder::new(source)?) as Box<dyn Read>);
    // Otherwise a long name of any size would be read into memory.
    let mut entries = Entries { tar: archive.entries()?.raw(true), next: None, hash: Sha256::new() };
    let header = entries.take(HEADER, MAX_HEADER_BYTES).context("it is no archive of Mayfly's")?;
    let Versioned { format, holds } = serde_json::from_slice::<Versioned<serde_json::Value>>(&header)?;
    ensure!(format == FORMAT, "it has format {format}, which this version cannot read");
    let value = take(serde_json::from_value(holds).context("its header is damaged")?, &mut entries)?;

    let expected = hex::encode(entries.hash.clone().finalize());
    ensure!(entries.take(TRAILER, 64)? == expected.as_bytes(), "it has been altered: its checksum does not match");
    ensure!(entries.tar.next().transpose()?.is_none(), "it has been altered: it goes on past its end");
    let padding =
        io::copy(&mut archive.into_inner().take(MAX_PADDING_BYTES), &mut io::sink()).context("it is cut short")?;
    ensure!(padding < MAX_PADDING_BYTES, "it has been altered: it goes on past its end");
    Ok(value)
}

impl Entries<'_, '_> {
    /// The name of the next entry.
    pub fn peek(&mut self) -> Result<String> {
        if self.next.is_none() {
            let entry = self.tar.next().context("it is cut short")?.context("it is cut short or damaged")?;
            let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            self.next = Some((name, entry));
        }
        Ok(self.next.as_ref().map(|(name, _)| name.clone()).unwrap_or_default())
    }

    pub fn peek_size(&mut self) -> Result<u64> {
        self.peek().map(|_| self.next.as_ref().map_or(0, |(_, entry)| entry.size()))
    }

    pub fn take(&mut self, expected: &str, limit: u64) -> Result<Vec<u8>> {
        let found = self.peek()?;
        let Some((_, mut entry)) = self.next.take().filter(|_| found == expected) else {
            bail!("it has been altered: {found:?} is where `{expected}` should be");
        };
        ensure!(entry.size() <= limit, Code::TooLarge.with(format!("its `{expected}` is over {limit} bytes")));
        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes).context("it is cut short or damaged")?;
        ensure!(bytes.len() as u64 == entry.size(), "it is cut short");
        absorb(&mut self.hash, expected, &bytes);
        Ok(bytes)
    }

    /// The next entry, if its name begins with `prefix`, and the rest of its name.
    pub fn under(&mut self, prefix: &str, limit: u64) -> Result<Option<(String, Vec<u8>)>> {
        let name = self.peek()?;
        name.strip_prefix(prefix).map(|rest| Ok((rest.into(), self.take(&name, limit)?))).transpose()
    }

    pub fn chunks(&mut self, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        while let Some((_, bytes)) = self.under("chunks/", CHUNK_BYTES)? {
            visit(&bytes)?;
        }
        Ok(())
    }

    /// Reads what `add_file` wrote into an empty file. `admit` is told how much has come so far.
    pub fn file(
        &mut self,
        name: &str,
        target: &File,
        limit: u64,
        mut admit: impl FnMut(u64) -> Result<()>,
    ) -> Result<()> {
        let size: u64 = str::from_utf8(&self.take(&format!("{name}/size"), 20)?)?.parse()?;
        ensure!(size <= limit, Code::TooLarge.with(format!("its `{name}` is over {limit} bytes")));
        target.set_len(size)?;
        let mut end = 0;
        let mut total = 0;
        while let Some((offset, bytes)) = self.under(&format!("{name}/"), CHUNK_BYTES)? {
            let fits = |offset: &u64| *offset >= end && offset.saturating_add(bytes.len() as u64) <= size;
            let offset = offset.parse().ok().filter(fits).context("it has been altered: a piece is out of place")?;
            end = offset + CHUNK_BYTES;
            total += bytes.len() as u64;
            admit(total)?;
            sparse::write(target, offset, &bytes)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use proptest::prelude::*;

    use super::*;

    const SIZE: u64 = 3 * CHUNK_BYTES;

    fn packed(pieces: &[(u64, u8)]) -> (Vec<u8>, Vec<u8>) {
        let file = tempfile::tempfile().unwrap();
        file.set_len(SIZE).unwrap();
        pieces.iter().for_each(|(offset, byte)| file.write_all_at(&[*byte], *offset).unwrap());
        let mut writer = Writer::new(Vec::new(), &Header::Volume { name: "name".into(), size_mb: Mib(1) }).unwrap();
        writer.add_file("volume", &file).unwrap();
        (writer.finish().unwrap(), content(&file))
    }

    fn content(file: &File) -> Vec<u8> {
        let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
        file.read_exact_at(&mut bytes, 0).map(|()| bytes).unwrap()
    }

    fn unpacked(archive: &[u8], limit: u64) -> Result<Vec<u8>> {
        let file = tempfile::tempfile().unwrap();
        read(archive, |_, entries| entries.file("volume", &file, limit, |_| Ok(()))).map(|()| content(&file))
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]
        #[test]
        fn an_archive_gives_what_was_put_in_or_is_refused(
            pieces in prop::collection::vec((0..SIZE, any::<u8>()), 0..4),
            at in any::<prop::sample::Index>(),
            flip in 1..=255u8,
        ) {
            let (archive, content) = packed(&pieces);
            prop_assert!(unpacked(&archive, SIZE).unwrap() == content);
            prop_assert!(unpacked(&archive, SIZE - 1).is_err());
            prop_assert!(unpacked(&archive[..at.index(archive.len())], SIZE).is_err());

            // Altered as it is, and altered inside by somebody who then compresses it again.
            let mut outer = archive.clone();
            let mut inner = zstd::decode_all(&*archive).unwrap();
            *at.get_mut(&mut outer) ^= flip;
            *at.get_mut(&mut inner) ^= flip;
            for altered in [outer, zstd::encode_all(&*inner, 1).unwrap()] {
                prop_assert!(unpacked(&altered, SIZE).ok().is_none_or(|found| found == content));
            }
        }
    }
}
