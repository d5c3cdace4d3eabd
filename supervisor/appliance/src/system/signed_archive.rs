//! The form of update bundles and packs: a tar file of a manifest, its signature, and the files that it describes.
//!
//! The signature is checked before anything else is read, and no name in the archive is ever used as a path.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

use crate::system::signature;

const MAX_MANIFEST_BYTES: u64 = 64 * 1024;

/// Checks a manifest against its signature.
pub type Verify = fn(manifest: &[u8], signature: &[u8]) -> Result<()>;

/// Accepts a signature by one of the image's update keys.
pub fn by_update_key(manifest: &[u8], signature: &[u8]) -> Result<()> {
    signature::verify(signature::UPDATE_KEYS, manifest, signature)
}

/// Gives the files of an archive in their order.
pub struct SignedArchive<'a, R: Read> {
    entries: tar::Entries<'a, R>,
    /// What the archive should be, for messages.
    kind: &'static str,
}

impl<'a, R: Read> SignedArchive<'a, R> {
    pub fn open(archive: &'a mut tar::Archive<R>, kind: &'static str) -> Result<Self> {
        // Without `raw`, a long name of any size would be read into memory.
        Ok(Self { entries: archive.entries()?.raw(true), kind })
    }

    /// Reads the manifest, which must be signed and have this format.
    pub fn manifest<T: DeserializeOwned>(&mut self, format: u32, verify: Verify) -> Result<T> {
        let json = self.small_file("manifest.json")?;
        let signature = self.small_file("manifest.sig")?;
        verify(&json, &signature)?;

        let manifest: serde_json::Value = serde_json::from_slice(&json)?;
        let found = &manifest["format"];
        ensure!(
            *found == format,
            "it has format {found}, which this version cannot read: update to an earlier one first"
        );
        serde_json::from_value(manifest).with_context(|| format!("it is no {}", self.kind))
    }

    /// Gives the next file, which must have this name.
    pub fn file(&mut self, name: &str) -> Result<tar::Entry<'a, R>> {
        let misplaced = || format!("it is cut short or is no {}: `{name}` is not where it should be", self.kind);
        let entry = self.entries.next().transpose().with_context(misplaced)?;
        entry.filter(|entry| *entry.path_bytes() == *name.as_bytes()).with_context(misplaced)
    }

    fn small_file(&mut self, name: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.file(name)?.take(MAX_MANIFEST_BYTES).read_to_end(&mut bytes).context("cannot read it")?;
        Ok(bytes)
    }
}

#[cfg(test)]
pub mod testing {
    use super::*;

    /// In these tests, a manifest's signature is a copy of it.
    pub fn by_copy(manifest: &[u8], signature: &[u8]) -> Result<()> {
        ensure!(manifest == signature, "unsigned");
        Ok(())
    }

    /// Makes an archive with no padding and no end, so that every byte but the headers' counts. Each file has 512 bytes.
    pub fn archive(manifest: &serde_json::Value, names: &[&str], content: &[u8; 512]) -> Vec<u8> {
        let manifest = format!("{:512}", manifest.to_string()).into_bytes();
        let mut archive = tar::Builder::new(Vec::new());
        let mut append = |name: &str, bytes: &[u8]| {
            let mut header = tar::Header::new_ustar();
            header.set_size(bytes.len() as u64);
            archive.append_data(&mut header, name, bytes).unwrap();
        };
        append("manifest.json", &manifest);
        append("manifest.sig", &manifest);
        for name in names {
            append(name, content);
        }
        archive.get_ref().clone()
    }
}
