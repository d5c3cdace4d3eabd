//! Packs guest-init into the guest's initramfs: `mayfly-initramfs INIT OUTPUT`.
//!
//! The same program always gives the same bytes, because bakes are keyed by the archive's digest.

use std::fs;
use std::io::Write;

use anyhow::{Context, Result, bail, ensure};
use cpio::NewcBuilder;

/// The archive stays in every guest's memory.
const MAX_INIT_BYTES: usize = 3 << 20;

fn pack(init: &[u8]) -> Result<Vec<u8>> {
    ensure!(init.len() < MAX_INIT_BYTES, "guest-init has {} bytes; it must stay under {MAX_INIT_BYTES}", init.len());
    ensure!(is_static(init).context("guest-init is not a 64-bit ELF program")?, "guest-init is not linked statically");
    let entries = [
        (NewcBuilder::new("dev").mode(0o040_755), &[][..]),
        (NewcBuilder::new("dev/console").mode(0o020_600).rdev_major(5).rdev_minor(1), &[]),
        (NewcBuilder::new("init").mode(0o100_755), init),
    ];
    let mut archive = Vec::new();
    for (inode, (entry, content)) in (1..).zip(entries) {
        let mut writer = entry.ino(inode).write(&mut archive, content.len() as u32);
        writer.write_all(content)?;
        writer.finish()?;
    }
    Ok(cpio::newc::trailer(archive)?)
}

/// Tells whether a program names no interpreter. Gives `None` if it is no 64-bit ELF file.
fn is_static(elf: &[u8]) -> Option<bool> {
    const PT_INTERP: usize = 3;
    let field = |at: usize, size: usize| {
        let little_endian = elf.get(at..at.checked_add(size)?)?;
        Some(little_endian.iter().rev().fold(0, |value, byte| value << 8 | usize::from(*byte)))
    };
    elf.strip_prefix(b"\x7fELF\x02")?;
    let table = field(32, 8)?;
    let entry_size = field(54, 2)?;
    let entries = field(56, 2)?;
    for index in 0..entries {
        let kind = field(table + index * entry_size, 4)?;
        if kind == PT_INTERP {
            return Some(false);
        }
    }
    Some(true)
}

fn main() -> Result<()> {
    let [_, init, output] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: mayfly-initramfs INIT OUTPUT")
    };
    let program = fs::read(init).with_context(|| format!("cannot read {init}"))?;
    let archive = pack(&program)?;
    fs::write(output, archive).with_context(|| format!("cannot write {output}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_init_that_could_not_boot_is_refused() {
        let refusal = |init: &[u8]| pack(init).unwrap_err().to_string();
        assert!(refusal(&fs::read("/bin/sh").unwrap()).contains("not linked statically"));
        assert!(refusal(b"#!/bin/sh").contains("not a 64-bit ELF"));
        assert!(refusal(&vec![0; MAX_INIT_BYTES]).contains("must stay under"));
    }
}
