//! An update bundle: a tar file of a manifest, its signature, and the three files that the manifest describes.
//!
//! The signature is checked before anything else is read, and no name in the archive is ever used as a path.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mayfly_types::appliance::Version;
use mayfly_types::platform::Software;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::operations::order_error::OrderError;
use crate::system::boot;

const FORMAT: u32 = 1;
const MAX_MANIFEST_BYTES: u64 = 64 * 1024;

/// Describes a bundle's version and its files. A later version may add fields.
#[derive(Deserialize)]
pub struct Manifest {
    pub version: Version,
    pub root_hash: String,
    /// What the version saves QEMU guests with. A version that does not say can resume none.
    pub software: Option<Software>,
    /// What the version saves Firecracker guests with, if it has Firecracker.
    pub firecracker: Option<Software>,
    verity: Part,
    root: Part,
    pub uki: Part,
}

impl Manifest {
    fn parse(json: &[u8]) -> Result<Self> {
        let format = serde_json::from_slice::<serde_json::Value>(json)?["format"].take();
        ensure!(
            format == FORMAT,
            "it has format {format}, which this version cannot read: update to an earlier one first"
        );
        Ok(serde_json::from_slice(json)?)
    }
}

#[derive(Deserialize)]
pub struct Part {
    bytes: u64,
    sha256: String,
}

impl Part {
    /// Fails unless `source` holds exactly this part.
    pub fn copy(&self, source: impl Read, mut target: impl Write) -> Result<()> {
        let mut source = source.take(self.bytes + 1);
        let mut hash = Sha256::new();
        let mut buffer = vec![0; 1 << 20];
        while let length @ 1.. = source.read(&mut buffer)? {
            hash.update(&buffer[..length]);
            target.write_all(&buffer[..length])?;
        }
        ensure!(source.limit() <= 1, "it is cut short");
        ensure!(hex::encode(hash.finalize()) == self.sha256, "it is not what was signed");
        Ok(())
    }
}

/// `verify` is given the manifest and its signature; `admit` may still refuse the version. The files go in `directory`,
/// under the names that systemd-sysupdate looks for.
pub fn unpack(
    bundle: impl Read,
    directory: &Path,
    verify: impl FnOnce(&[u8], &[u8]) -> Result<()>,
    admit: impl FnOnce(&Manifest) -> Result<(), OrderError>,
) -> Result<Manifest, OrderError> {
    let mut archive = tar::Archive::new(bundle);
    // Otherwise a long name of any size would be read into memory.
    let mut entries = archive.entries()?.raw(true);
    let mut next = |name: &str| {
        let entry = entries.next().and_then(Result::ok).filter(|entry| *entry.path_bytes() == *name.as_bytes());
        entry.with_context(|| format!("it is cut short or is no update bundle: `{name}` is not where it should be"))
    };
    let mut small = |name| {
        let mut bytes = Vec::new();
        next(name)?.take(MAX_MANIFEST_BYTES).read_to_end(&mut bytes).map(|_| bytes).context("cannot read it")
    };
    let manifest = small("manifest.json")?;
    let signature = small("manifest.sig")?;
    verify(&manifest, &signature)?;
    let manifest = Manifest::parse(&manifest)?;
    admit(&manifest)?;

    let [root, verity] = boot::partition_uuids(&manifest.root_hash)?;
    let version = &manifest.version;
    for (name, part, file) in [
        ("verity", &manifest.verity, format!("mayfly_{version}_{verity}.verity")),
        ("root", &manifest.root, format!("mayfly_{version}_{root}.root")),
        ("uki", &manifest.uki, format!("mayfly_{version}.efi")),
    ] {
        part.copy(next(name)?, File::create(directory.join(file))?).with_context(|| format!("its `{name}`"))?;
    }
    Ok(manifest)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    const CONTENT: &[u8] = &[7; 512];

    /// Makes a bundle with no padding and no end, so that every byte but the headers' counts.
    fn bundle() -> Vec<u8> {
        let part = json!({"bytes": CONTENT.len(), "sha256": hex::encode(Sha256::digest(CONTENT))});
        let manifest = json!({"format": 1, "version": "2", "root_hash": "ab".repeat(32), "verity": part, "root": part, "uki": part});
        let manifest = format!("{:512}", manifest.to_string()).into_bytes();
        let mut archive = tar::Builder::new(Vec::new());
        for (name, bytes) in [
            ("manifest.json", &manifest[..]),
            ("manifest.sig", &manifest),
            ("verity", CONTENT),
            ("root", CONTENT),
            ("uki", CONTENT),
        ] {
            let mut header = tar::Header::new_ustar();
            header.set_size(bytes.len() as u64);
            archive.append_data(&mut header, name, bytes).unwrap();
        }
        archive.into_inner().unwrap()[..5120].into()
    }

    fn is_taken(bundle: &[u8]) -> bool {
        let verify = |manifest: &[u8], signature: &[u8]| (manifest == signature).then_some(()).context("unsigned");
        unpack(bundle, tempfile::tempdir().unwrap().path(), verify, |_| Ok(())).is_ok()
    }

    proptest! {
        #[test]
        fn only_a_whole_and_unchanged_bundle_is_taken(at in 0..5120usize) {
            let mut bundle = bundle();
            prop_assert!(is_taken(&bundle) && !is_taken(&bundle[..at]));
            bundle[at | 512] ^= 1;
            prop_assert!(!is_taken(&bundle));
        }
    }
}
