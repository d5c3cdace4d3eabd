//! The guest's kernel image. There is one, a bzImage, and each VMM boots a copy in the form that it needs.

use std::fs::{self, File, Permissions};
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use lz4_flex::frame::FrameDecoder;

// Where the x86 boot protocol puts these fields of the image's header.
const SETUP_SECTORS: usize = 0x1f1;
const INITRD_ADDR_MAX: Range<usize> = 0x22c..0x230;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;

const SECTOR_BYTES: usize = 512;

/// Writes a copy of the kernel for QEMU to boot into `directory`, and gives its path.
///
/// QEMU's loader moves the initramfs off the ACPI tables at the top of memory, unless it ends just where the kernel's
/// header allows. With exactly 2 GiB it does, and the guest finds no devices. So the copy allows it anywhere.
pub fn copy_for_qemu(kernel: &Path, directory: &Path) -> Result<PathBuf> {
    let mut image = fs::read(kernel).with_context(|| format!("cannot read {kernel:?}"))?;
    let highest_address = image.get_mut(INITRD_ADDR_MAX).context("the guest's kernel is no bzImage")?;
    highest_address.fill(0xff);

    let copy = directory.join("kernel");
    fs::write(&copy, image)?;
    fs::set_permissions(&copy, Permissions::from_mode(0o444))?;
    Ok(copy)
}

/// Writes the ELF kernel that Firecracker boots to `target`, taking it out of the bzImage.
pub fn unpack_for_firecracker(kernel: &Path, mut target: &File) -> Result<()> {
    let image = fs::read(kernel)?;
    let Payload { compressed, size } = Payload::find(&image).context("it is no bzImage")?;

    let mut decoder = FrameDecoder::new(compressed);
    let written = std::io::copy(&mut decoder, &mut target).context("it is not compressed with LZ4")?;
    ensure!(written == u64::from(size), "it has {written} bytes, not {size}");
    Ok(())
}

/// The ELF kernel inside a bzImage.
struct Payload<'a> {
    compressed: &'a [u8],
    /// The kernel's full size, which follows the compressed bytes in the image.
    size: u32,
}

impl<'a> Payload<'a> {
    fn find(image: &'a [u8]) -> Option<Self> {
        let setup_sectors = usize::from(*image.get(SETUP_SECTORS)?);
        let start = (setup_sectors + 1) * SECTOR_BYTES + header_field(image, PAYLOAD_OFFSET)?;
        let length = header_field(image, PAYLOAD_LENGTH)?;

        let payload = image.get(start..)?.get(..length)?;
        let (compressed, size) = payload.split_last_chunk()?;
        Some(Self { compressed, size: u32::from_le_bytes(*size) })
    }
}

/// Reads a 32-bit field of the image's header.
fn header_field(image: &[u8], offset: usize) -> Option<usize> {
    let bytes = image.get(offset..)?.first_chunk()?;
    Some(u32::from_le_bytes(*bytes) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_payload_is_where_the_header_says_and_a_short_image_has_none() {
        let mut image = vec![0; 2 * SECTOR_BYTES + 3];
        image[SETUP_SECTORS] = 1;
        image[PAYLOAD_OFFSET] = 3;
        image[PAYLOAD_LENGTH] = 7;
        image.extend(b"elf");
        image.extend(900u32.to_le_bytes());

        let payload = Payload::find(&image).unwrap();
        assert_eq!(payload.compressed, b"elf");
        assert_eq!(payload.size, 900);

        image.pop();
        assert!(Payload::find(&image).is_none());
    }
}
