//! Chooses between KVM and software emulation, by booting a guest.
//!
//! /dev/kvm can open, and even create a VM, on a host that cannot run a kernel in it.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mayfly_types::config::{AcceleratorChoice, VmmChoice};
use mayfly_types::{Accelerator, Describe, Mib, Result, Shape};
use tokio_util::sync::CancellationToken;

use crate::host::context::Host;
use crate::machine::job::{self, Job, RecordError};
use crate::machine::recipe::{Files, Recipe};

/// The setting that holds the last boot of the host in which KVM ran a guest.
const PROVEN_SETTING: &str = "kvm_proven";
const PURPOSE: &str = "probe";
const PROBE_DISK: Mib = Mib(64);
/// Under nested virtualization a boot fails now and then, although KVM works.
const MOST_BOOTS: u32 = 3;

/// The accelerator that this host's guests run with.
pub struct Selected {
    pub accelerator: Accelerator,
    /// Why it is not KVM, if KVM was preferred.
    pub fallback: Option<String>,
}

/// Selects the accelerator that the settings ask for. KVM is tried by booting `files`.
pub async fn select(host: &Arc<Host>, files: Files, cancel: &CancellationToken) -> Result<Selected> {
    match host.config.accelerator {
        AcceleratorChoice::Tcg => return Ok(Selected { accelerator: Accelerator::Tcg, fallback: None }),
        _ if host.config.vmm == VmmChoice::Firecracker => {
            check_and_probe(host, files, cancel).await.describe("`vmm` is `firecracker`, which needs KVM")?;
        }
        AcceleratorChoice::Kvm => probe(host, files, cancel).await.describe("`accelerator` is `kvm`")?,
        AcceleratorChoice::Auto => match check_and_probe(host, files, cancel).await {
            Ok(()) => {}
            Err(error) if cancel.is_cancelled() => return Err(error),
            Err(error) => {
                tracing::warn!("falling back to software emulation (tcg), which is much slower: {error}");
                return Ok(Selected { accelerator: Accelerator::Tcg, fallback: Some(error.to_string()) });
            }
        },
    }
    Ok(Selected { accelerator: Accelerator::Kvm, fallback: None })
}

/// Probes KVM, unless the processor shows that the probe could only time out.
async fn check_and_probe(host: &Arc<Host>, files: Files, cancel: &CancellationToken) -> Result<()> {
    mayfly_vmm::arch::require_virtualization()?;
    probe(host, files, cancel).await
}

/// Boots a guest under KVM. One that fails early is followed by another, while `kvm_probe_seconds` last.
async fn probe(host: &Arc<Host>, files: Files, cancel: &CancellationToken) -> Result<()> {
    File::options().read(true).write(true).open("/dev/kvm").describe("cannot open /dev/kvm")?;
    let timeout = Duration::from_secs(host.config.kvm_probe_seconds);
    let began = Instant::now();
    for _ in 1..MOST_BOOTS {
        match boot(host, files.clone(), timeout, cancel).await {
            Err(error) if began.elapsed() < timeout && !cancel.is_cancelled() => {
                tracing::warn!("trying KVM again: {error}");
            }
            outcome => return outcome,
        }
    }
    boot(host, files, timeout, cancel).await
}

/// Boots one guest under KVM, and records that this worked.
async fn boot(host: &Arc<Host>, files: Files, timeout: Duration, cancel: &CancellationToken) -> Result<()> {
    let recipe = Recipe::new(files, Shape { disk_mb: PROBE_DISK, ..Shape::default() }, Accelerator::Kvm);
    let job = Job::new(PURPOSE, recipe, timeout);

    let booted = match job::record(host, PURPOSE).await {
        Ok(recorded) => job.run_recorded(host, recorded, cancel, async |_| Ok(())).await,
        // A full disk says nothing about KVM, and the supervisor must start for anything to be destroyed.
        Err(RecordError::Ledger(full @ mayfly_ledger::Error::Full)) => {
            let was_proven = host.ledger.setting(PROVEN_SETTING).await?.is_some();
            return if was_proven { Ok(()) } else { Err(full).describe("KVM cannot be tried") };
        }
        Err(error) => Err(error.into()),
    };
    booted.describe("KVM cannot boot a guest")?;

    host.ledger.set(PROVEN_SETTING, host.boot_id.clone()).await?;
    Ok(())
}
