//! Machines that the supervisor boots for itself: bakes, the mending of volumes, and the proofs that KVM and sandboxes
//! work.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use mayfly_ledger::resource::{self, Left};
use mayfly_protocol::Request;
use mayfly_types::config::{AcceleratorChoice, VmmChoice};
use mayfly_types::{Accelerator, EgressRules, OrgId, Shape};
use mayfly_util::lock;
use tokio_util::sync::CancellationToken;

use crate::images::built_in::Template;
use crate::host::context::Host;
use crate::machine::plan::{Backing, Files, Machine, Plan, Recipe, unless_cancelled};
use crate::model::trace::Trace;

/// The last boot of the host in which KVM ran a guest.
const PROVEN_SETTING: &str = "kvm_proven";

pub struct Job {
    /// Names it in the audit.
    purpose: &'static str,
    recipe: Recipe,
    /// For the guest's first answer.
    timeout: Duration,
}

impl Job {
    pub fn new(purpose: &'static str, files: Files, shape: Shape, accelerator: Accelerator, timeout: Duration) -> Self {
        let recipe =
            Recipe { files, shape, accelerator, rules: EgressRules::default(), volumes: Vec::new(), in_memory: false };
        Self { purpose, recipe, timeout }
    }

    pub fn with_volume(mut self, file: std::fs::File) -> Self {
        self.recipe.volumes.push((Backing::Attached(file), false));
        self
    }
}

/// Puts a machine of the host's own on record, and gives its holder's name. `release` must follow.
pub async fn record(host: &Host, purpose: &str) -> Result<(String, Plan)> {
    let plan = Plan::new(host).await?;
    let holder = format!("{purpose}-{}", plan.id);
    lock(&host.jobs).insert(holder.clone());
    let name = holder.clone();
    let planned = plan.resources();
    if let Err(error) =
        host.ledger.write("job", move |db| resource::record(db, &OrgId::system(), &name, &planned)).await
    {
        plan.abandon(host).await;
        lock(&host.jobs).remove(&holder);
        return Err(error.into());
    }
    Ok((holder, plan))
}

/// Boots a guest with no network, hands it to `work` once it answers, and releases it whatever happens.
pub async fn run<T, F>(
    host: &Arc<Host>,
    Job { purpose, recipe, timeout }: Job,
    cancel: &CancellationToken,
    work: impl FnOnce(Machine) -> F,
) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let (holder, plan) = record(host, purpose).await?;
    let result = async {
        let machine = plan.make(host, recipe, cancel, &mut Trace::default()).await?;
        machine.vm.resume().await?;
        if let Err(error) = unless_cancelled(cancel, machine.ask(&Request::Ping, timeout)).await {
            return Err(with_console(error, &machine).await);
        }
        work(machine).await
    }
    .await;
    release(host, &holder).await;
    result
}

async fn with_console(error: anyhow::Error, machine: &Machine) -> anyhow::Error {
    let console = tokio::time::timeout(Duration::from_secs(2), machine.vm.read_console()).await;
    let Ok(Ok(console)) = console else { return error };
    let text = String::from_utf8_lossy(&console);
    let telling = text.lines().find(|line| line.starts_with("Error") || line.contains("Kernel panic"));
    match telling.or_else(|| text.lines().last()) {
        Some(line) => anyhow!("{error:#} (its console said: {:.300})", line.trim()),
        None => error,
    }
}

/// Ends a job that is in `Host::jobs`. It has no receipt, so its rows go once they are all closed. What fails stays in
/// the ledger, where the audit shows it and the reconciler retries it.
pub async fn release(host: &Host, holder: &str) {
    let name = holder.to_owned();
    match host.kinds.release_all(&host.ledger, holder, || host.now(), move |db, _| resource::forget(db, &name)).await {
        Ok(Left::Nothing) => {}
        Ok(_) => tracing::error!(holder, "some of its resources could not be released"),
        Err(error) => tracing::error!(holder, "cannot record its release: {error}"),
    }
    lock(&host.jobs).remove(holder);
}

/// Gives the accelerator to use, and why it is not KVM if that was preferred.
pub async fn choose_accelerator(
    host: &Arc<Host>,
    template: &Arc<Template>,
    cancel: &CancellationToken,
) -> Result<(Accelerator, Option<String>)> {
    // /dev/kvm can open, and even create a VM, on a host that cannot run a kernel in it.
    let prove = async {
        std::fs::File::options().read(true).write(true).open("/dev/kvm").context("cannot open /dev/kvm")?;
        let timeout = Duration::from_secs(host.config.kvm_probe_seconds);
        let shape = Shape { disk_mb: mayfly_types::Mib(64), ..Shape::default() };
        match run(host, Job::new("probe", template.files(), shape, Accelerator::Kvm, timeout), cancel, async |_| Ok(()))
            .await
        {
            Ok(()) => Ok(host.ledger.set(PROVEN_SETTING, host.boot_id.clone()).await?),
            // A full disk says nothing about KVM, and the supervisor must start for anything to be destroyed.
            Err(error) if matches!(error.downcast_ref(), Some(mayfly_ledger::Error::Full)) => {
                let was_proven = host.ledger.setting(PROVEN_SETTING).await?.is_some();
                if was_proven { Ok(()) } else { Err(error.context("KVM cannot be tried")) }
            }
            Err(error) => Err(error.context("KVM cannot boot a guest")),
        }
    };
    match host.config.accelerator {
        AcceleratorChoice::Tcg => Ok((Accelerator::Tcg, None)),
        _ if host.config.vmm == VmmChoice::Firecracker => {
            let proven = async { require_extensions().map(|()| prove)?.await }.await;
            proven.context("`vmm` is `firecracker`, which needs KVM").map(|()| (Accelerator::Kvm, None))
        }
        AcceleratorChoice::Kvm => prove.await.context("`accelerator` is `kvm`").map(|()| (Accelerator::Kvm, None)),
        AcceleratorChoice::Auto => match async { require_extensions().map(|()| prove)?.await }.await {
            Ok(()) => Ok((Accelerator::Kvm, None)),
            Err(error) if cancel.is_cancelled() => Err(error),
            Err(error) => {
                tracing::warn!("falling back to software emulation (tcg), which is much slower: {error:#}");
                Ok((Accelerator::Tcg, Some(format!("{error:#}"))))
            }
        },
    }
}

/// Without these, /dev/kvm is some stand-in that cannot run an ordinary kernel, and the proof would only time out.
fn require_extensions() -> Result<()> {
    let processors = std::fs::read_to_string("/proc/cpuinfo").context("cannot read /proc/cpuinfo")?;
    if !processors.split_whitespace().any(|flag| flag == "vmx" || flag == "svm") {
        bail!("KVM cannot boot a guest: the processor offers neither VT-x nor AMD-V");
    }
    Ok(())
}
