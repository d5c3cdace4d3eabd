//! The ELF kernel that Firecracker boots, taken out of the bzImage that QEMU does, so that a guest has one kernel.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// Fields of the x86 boot protocol's header.
const SETUP_SECTORS: usize = 0x1f1;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;

/// The compressed kernel, and its full size, which follows it.
fn payload(image: &[u8]) -> Option<(&[u8], u32)> {
    let field = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let start = (usize::from(*image.get(SETUP_SECTORS)?) + 1) * 512 + field(PAYLOAD_OFFSET)?;
    let (compressed, size) = image.get(start..)?.get(..field(PAYLOAD_LENGTH)?)?.split_last_chunk()?;
    Some((compressed, u32::from_le_bytes(*size)))
}

pub fn unpack(kernel: &Path, mut target: &File) -> Result<()> {
    let image = std::fs::read(kernel)?;
    let (compressed, size) = payload(&image).context("it is no bzImage")?;
    let written = std::io::copy(&mut lz4_flex::frame::FrameDecoder::new(compressed), &mut target)
        .context("it is not compressed with LZ4")?;
    ensure!(written == u64::from(size), "it has {written} bytes, not {size}");
    Ok(())
}
