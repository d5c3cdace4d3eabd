//! At start-up, adopts the sandboxes that still run, and sends every other one down the usual way out.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use mayfly_catalog::Pressure;
use mayfly_catalog::kind::{REMOTE_OBJECT, SHARED_STATE, STORE_REFERENCE};
use mayfly_ledger::Connection;
use mayfly_ledger::resource::{self, Resource};
use mayfly_tenancy::events::Act;
use mayfly_types::{Error, OrgId, Reason, Result, SandboxId, Status};
use serde_json::json;
use tracing::Instrument;

use crate::db::sandboxes::{self, SandboxRow};
use crate::db::{spending, trees};
use crate::host::capacity::Capacity;
use crate::host::context::Host;
use crate::host::paths;
use crate::host::tasks::Tasks;
use crate::instance::disposal::{Disposal, writes_volumes};
use crate::instance::driver::{DriverContext, InitialState, StateDriver};
use crate::machine::Machine;
use crate::machine::lazy::loader::Loader;

use crate::model::record::Record;
use crate::model::recovery::{Evidence, Fate};
use crate::model::redact::Redactor;
use crate::model::resources::is_of_machine;
use crate::model::state_machine::{Event, StateMachine};
use crate::service::lifecycle::{shutdown, wake};

const AT_ONCE: usize = 16;
const ADOPTION_TIMEOUT: Duration = Duration::from_secs(30);

/// Takes over what an earlier supervisor left.
pub struct Recovery<'a> {
    pub host: &'a Arc<Host>,
    pub tasks: &'a Tasks,
    pub capacity: &'a Capacity,
    pub drivers: &'a Arc<DriverContext>,
}

/// What was found on the host, apart from each sandbox's own rows.
struct Survey {
    /// The names of the VMMs that still run.
    running_vmms: Vec<String>,
    unanswered_trees: HashSet<String>,
    /// The boot of the host in which the last supervisor set out to leave nothing running, if it did.
    vacated_boot: Option<String>,
}

/// A sandbox's rows, and what is to become of it.
struct Examined {
    row: SandboxRow,
    resources: Vec<Resource>,
    has_disk: bool,
    fate: Fate,
    /// What goes on filling the memory of a guest that was restored lazily.
    loader: Result<Option<Loader>>,
}

impl Recovery<'_> {
    /// Returns once every sandbox that is not confirmed destroyed has a state driver.
    pub async fn run(&self) -> Result<()> {
        let running_vmms = self.host.launcher.adopt_all().await?;
        let unanswered_trees = self.host.ledger.write_even_if_full("trees", trees::unanswered).await?;
        let now = self.host.now();
        self.host.ledger.write_even_if_full("spending", move |db| spending::recover(db, now)).await?;
        let vacated_boot = shutdown::vacated_boot(self.host).await?;
        let survey = Survey { running_vmms, unanswered_trees, vacated_boot };

        let rows = self.host.ledger.read(sandboxes::unconfirmed).await?;
        // Every loader starts before any state driver, which could otherwise delete a pack that a loader still needs.
        let examinations: Vec<_> = rows.into_iter().map(|row| self.examine(row, &survey)).collect();
        let examined: Vec<_> = stream::iter(examinations).buffered(AT_ONCE).try_collect().await?;
        let recoveries: Vec<_> = examined.into_iter().map(|sandbox| self.recover(sandbox)).collect();
        stream::iter(recoveries).buffer_unordered(AT_ONCE).try_collect::<()>().await?;

        if survey.vacated_boot.is_some() {
            shutdown::forget_vacated_boot(self.host).await?;
        }
        Ok(())
    }

    async fn examine(&self, row: SandboxRow, survey: &Survey) -> Result<Examined> {
        let host = self.host;
        let resources = self.open_resources(&row.record.sandbox.id).await?;
        let has_disk = resources.iter().any(|resource| resource.kind == paths::DISK && host.path(resource).exists());
        let fate = self.fate_of(&row, has_disk, survey);
        let mut loader = Ok(None);
        if matches!(fate, Fate::IsAdopted) {
            let machine = &row.record.machine.id;
            loader = Loader::adopt(host, machine, &host.path(&paths::directory_of(machine)));
        }
        Ok(Examined { row, resources, has_disk, fate, loader })
    }

    async fn recover(&self, Examined { row, resources, has_disk, fate, loader }: Examined) -> Result<()> {
        let host = self.host;
        let id = row.record.sandbox.id.clone();
        let SandboxRow { org, mut record, idle_since, ending, .. } = row;

        let mut disposal = Disposal { is_committed: ending.is_some(), ..Disposal::default() };
        let mut machine = None;
        let mut reason = None;
        match fate {
            Fate::Ends(why) => reason = Some(why),
            Fate::KeepsDisk => record = self.keep_disk(&org, record).await?,
            Fate::StaysHibernated if record.has_disk_in_place() && has_disk => {}
            // A backup holds no machine's disk.
            Fate::StaysHibernated if record.has_disk_in_place() => reason = Some(Reason::ResourceLost),
            // It may have been about to wake.
            Fate::StaysHibernated if resources.iter().any(is_of_machine) => wake::retire_machine(host, &id).await?,
            Fate::StaysHibernated => {}
            Fate::IsAdopted => match self.adopt(&record, &resources, loader).await {
                Ok(adopted) => machine = Some(Arc::new(adopted)),
                Err(error) => {
                    disposal.notes.push(format!("cannot adopt it: {error}"));
                    reason = Some(Reason::ResourceLost);
                }
            },
        }
        if reason.is_some()
            && let Some(cpu_ms) = self.final_cpu_ms(&record, &resources).await
        {
            disposal.reading.usage.cpu_ms = cpu_ms;
        }

        let secrets = Vec::from_iter(host.environment_of(&record).await?.secrets);
        let redactor = Redactor::new(&secrets)?;
        let ticket = match record.sandbox.status {
            Status::Hibernated => None,
            _ => Some(self.capacity.reserve_unchecked(&org, &record.sandbox)?),
        };

        let span = tracing::info_span!("sandbox", sandbox = %id);
        // A guest that may be stalled with writes to a volume must not be found idle before its stall is noticed.
        let may_hold_writes = writes_volumes(&record.sandbox.volumes) && host.disk_pressure.now() <= Pressure::Short;
        let idle_since = idle_since.filter(|_| !may_hold_writes).unwrap_or(host.now());
        let mut state = StateMachine::of(&record.sandbox, idle_since).adopted(record.status());
        // No heartbeat could be taken while no supervisor ran.
        state.apply(Event::Heartbeat, host.now());
        match reason {
            Some(reason) => state = state.found_ended(reason),
            None => span.in_scope(|| tracing::info!("adopted")),
        }
        let initial = InitialState { org, record, state, machine, ticket, redactor, disposal };
        let driver = StateDriver::register(self.drivers.clone(), initial);
        self.tasks.spawn(driver.run().instrument(span));
        Ok(())
    }

    /// Records a sandbox as hibernated with its disk in place, and retires the rest of its machine. This needs no room.
    async fn keep_disk(&self, org: &OrgId, mut record: Record) -> Result<Record> {
        record.sandbox.status = Status::Hibernated;
        record.sandbox.wakes_cold = true;
        let act = Act::by_supervisor(org.clone(), self.host.now());
        let commit = move |db: &Connection| {
            let id = record.sandbox.id.as_str();
            let kept = [paths::DIRECTORY, paths::DISK, STORE_REFERENCE];
            resource::retire(db, id, |resource| is_of_machine(resource) && !kept.contains(&resource.kind.as_str()))?;
            // A pack or a loan can only be that of a lazy wake, whose memory is of no more use.
            resource::retire(db, id, |resource| [REMOTE_OBJECT, SHARED_STATE].contains(&resource.kind.as_str()))?;
            sandboxes::update(db, &record)?;
            let flushed = record.paused.is_some_and(|paused| paused.is_flushed);
            act.record(db, "sandbox.disk_kept", id, json!({"flushed": flushed}))?;
            Ok(record)
        };
        Ok(self.host.ledger.write_even_if_full("disk_kept", commit).await?)
    }

    fn fate_of(&self, row: &SandboxRow, has_disk: bool, survey: &Survey) -> Fate {
        let Record { sandbox, machine, .. } = &row.record;
        let vmm = self.host.launcher.plan(&machine.id);
        let evidence = Evidence {
            recorded_ending: row.ending.as_ref().map(|ending| ending.reason),
            is_in_unanswered_tree: sandbox.tree_id.as_ref().is_some_and(|tree| survey.unanswered_trees.contains(tree)),
            host_has_rebooted: machine.host_boot_id != self.host.boot_id,
            vmm_is_running: survey.running_vmms.contains(&vmm.name),
            was_left_at_stop: survey.vacated_boot.as_ref() == Some(&machine.host_boot_id),
            has_disk,
        };
        Fate::of(sandbox, evidence)
    }

    /// Gives the resources that a sandbox has not finished with.
    async fn open_resources(&self, id: &SandboxId) -> Result<Vec<Resource>> {
        let holder = id.to_string();
        let open = self.host.ledger.read(move |db| resource::open(db, &holder)).await?;
        Ok(open.into_iter().filter(|row| !row.retired).map(|row| row.resource).collect())
    }

    async fn adopt(&self, record: &Record, resources: &[Resource], loader: Result<Option<Loader>>) -> Result<Machine> {
        let adoption = async {
            let machine = Machine::adopt(self.host, resources, record.sandbox.network.rules()?, loader?).await?;
            if record.paused.is_some() {
                return Ok(machine);
            }
            // The last supervisor may have stopped the guest, and died before it could let it go on.
            if machine.loader.as_ref().is_some_and(Loader::needs_bucket) {
                machine.go_on_in_background(&self.host.clock, Vec::new(), false);
            } else {
                machine.go_on(&self.host.clock, Vec::new()).await?;
            }
            Ok(machine)
        };
        match tokio::time::timeout(ADOPTION_TIMEOUT, adoption).await {
            Ok(outcome) => outcome,
            Err(elapsed) => Err(Error::internal(format!("its VMM does not answer: {elapsed}"))),
        }
    }

    /// Gives the processor time that a dead sandbox used in all, if its cgroup, which outlives the VMM, is still there.
    async fn final_cpu_ms(&self, record: &Record, resources: &[Resource]) -> Option<u64> {
        let enclosure = self.host.enclosures.among(resources).ok()?;
        let cpu_time = enclosure.cpu_time().await.ok()?;

        let in_this_machine = (cpu_time.as_millis() as u64).saturating_sub(record.machine.cpu_ms_before);
        let in_earlier_machines = record.woken.map_or(0, |woken| woken.usage.cpu_ms);
        Some(in_earlier_machines + in_this_machine)
    }
}
