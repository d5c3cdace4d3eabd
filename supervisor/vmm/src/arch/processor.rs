//! What /proc/cpuinfo says about the host's processor.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use mayfly_types::Accelerator;

/// The flags of Intel's VT-x and of AMD-V.
const VIRTUALIZATION_FLAGS: [&str; 2] = ["vmx", "svm"];

/// What a guest can see of the host's processor, and so what its saved memory depends on.
#[derive(Debug, Clone, PartialEq)]
pub struct ProcessorIdentity {
    /// The model's name, followed by `(family/model/stepping)`.
    pub name: String,
    /// The features that a guest may be using.
    pub features: BTreeSet<String>,
}

/// Identifies the host's processor. Under KVM a guest sees its features, and under emulation only its clock rate.
pub fn processor_identity(accelerator: Accelerator) -> Result<ProcessorIdentity> {
    let cpuinfo = read_cpuinfo()?;
    Ok(parse_identity(&cpuinfo, accelerator))
}

/// Fails unless the processor has virtualization extensions.
///
/// Without them, /dev/kvm is some stand-in that cannot run an ordinary kernel, and a trial boot would only time out.
pub fn require_virtualization() -> Result<()> {
    let cpuinfo = read_cpuinfo()?;
    let has_extensions = cpuinfo.split_whitespace().any(|word| VIRTUALIZATION_FLAGS.contains(&word));
    ensure!(has_extensions, "KVM cannot boot a guest: the processor offers neither VT-x nor AMD-V");
    Ok(())
}

fn read_cpuinfo() -> Result<String> {
    std::fs::read_to_string("/proc/cpuinfo").context("cannot read /proc/cpuinfo")
}

fn parse_identity(cpuinfo: &str, accelerator: Accelerator) -> ProcessorIdentity {
    let model_name = field(cpuinfo, "model name");
    let family = field(cpuinfo, "cpu family");
    let model = field(cpuinfo, "model");
    let stepping = field(cpuinfo, "stepping");

    let features = match accelerator {
        Accelerator::Kvm => field(cpuinfo, "flags").split(' ').map(str::to_owned).collect(),
        Accelerator::Tcg => BTreeSet::new(),
    };
    ProcessorIdentity { name: format!("{model_name} ({family}/{model}/{stepping})"), features }
}

/// Gives the first processor's value for a field, or an empty string if there is no such field.
fn field<'a>(cpuinfo: &'a str, name: &str) -> &'a str {
    for line in cpuinfo.lines() {
        if let Some((key, value)) = line.split_once(':')
            && key.trim() == name
        {
            return value.trim();
        }
    }
    ""
}

#[cfg(test)]
mod tests {
    use super::*;

    const CPUINFO: &str = "processor\t: 0\ncpu family\t: 25\nmodel\t\t: 1\nmodel name\t: Example 64\nstepping\t: 2\n\
                           flags\t\t: sse2 avx\n\nprocessor\t: 1\nmodel\t\t: 9\n";

    #[test]
    fn the_first_processor_is_named_and_only_kvm_exposes_its_features() {
        let under_kvm = parse_identity(CPUINFO, Accelerator::Kvm);
        assert_eq!(under_kvm.name, "Example 64 (25/1/2)");
        assert_eq!(Vec::from_iter(under_kvm.features), ["avx", "sse2"]);

        let emulated = parse_identity(CPUINFO, Accelerator::Tcg);
        assert_eq!(emulated.name, "Example 64 (25/1/2)");
        assert!(emulated.features.is_empty());
    }
}
