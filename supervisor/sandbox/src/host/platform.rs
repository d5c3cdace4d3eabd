//! What this host's guests depend on. It is stored with each saved guest, to decide where that can resume.

use anyhow::Result;
use mayfly_types::Accelerator;
use mayfly_types::platform::{Platform, Software};
use mayfly_vmm::arch;

/// Describes this host as a guest sees it under `accelerator`.
pub fn of_this_host(software: &Software, accelerator: Accelerator) -> Result<Platform> {
    let processor = arch::processor_identity(accelerator)?;
    Ok(Platform {
        software: software.clone(),
        accelerator,
        processor: processor.name,
        features: processor.features,
        architecture: arch::ARCHITECTURE,
    })
}
