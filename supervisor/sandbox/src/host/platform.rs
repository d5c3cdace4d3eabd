//! What this host's guests depend on.

use anyhow::{Context, Result};
use mayfly_types::Accelerator;
use mayfly_types::platform::{Platform, Software};

/// Under KVM a guest sees the host's processor, and under emulation only its clock rate.
pub fn of_this_host(software: &Software, accelerator: Accelerator) -> Result<Platform> {
    let processors = std::fs::read_to_string("/proc/cpuinfo").context("cannot read /proc/cpuinfo")?;
    let field = |name: &str| {
        let mut fields = processors.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map_or("", |(_, value)| value.trim())
    };
    let [name, family, model, stepping] = ["model name", "cpu family", "model", "stepping"].map(field);
    let features = field("flags").split(' ').filter(|_| accelerator == Accelerator::Kvm).map(str::to_owned).collect();
    let processor = format!("{name} ({family}/{model}/{stepping})");
    Ok(Platform {
        software: software.clone(),
        accelerator,
        processor,
        features,
        architecture: mayfly_vmm::arch::ARCHITECTURE,
    })
}
