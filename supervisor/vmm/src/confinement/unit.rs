//! A transient systemd scope for each machine, and the resource kind for it.
//!
//! A scope, not a service: the VMM is forked and confined just as it is without systemd, and inherits its descriptors.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use mayfly_ledger::resource::{Gone, Kind, Resource};
use mayfly_types::{InstanceId, MachineId};
use serde::Serialize;
use zbus::{Connection, DynamicType, Message, OwnedObjectPath, OwnedVariant, Variant};

use super::limits::Limits;

pub const KIND: &str = "unit";
pub const SLICE: &str = "mayfly.slice";
const SYSTEMD: &str = "org.freedesktop.systemd1";
const MANAGER: &str = "/org/freedesktop/systemd1";
const TIMEOUT: Duration = Duration::from_secs(15);

const FIRST_POLL: Duration = Duration::from_millis(1);
const SLOWEST_POLL: Duration = Duration::from_millis(100);
/// The ends of the names of D-Bus errors which say that there was nothing to do.
const ALREADY_DONE: [&str; 3] = [".NoSuchUnit", ".NoSuchProcess", ".NotReferenced"];

/// A unit as `ListUnitsByPatterns` gives it. The first field is its name.
type ListedUnit = (String, String, String, String, String, String, OwnedObjectPath, u32, String, OwnedObjectPath);

#[derive(Debug, thiserror::Error)]
enum CallError {
    #[error("cannot reach systemd on the system bus")]
    Unreachable(#[source] zbus::Error),
    #[error("systemd's {method} failed")]
    Failed { method: &'static str, source: zbus::Error },
}

impl CallError {
    fn says_already_done(&self) -> bool {
        let Self::Failed { source: zbus::Error::MethodError(name, ..), .. } = self else { return false };
        ALREADY_DONE.iter().any(|end| name.as_str().ends_with(end))
    }
}

pub struct Units {
    /// The start of the name of each of this instance's units.
    prefix: String,
    bus: tokio::sync::Mutex<Option<Connection>>,
    /// The name of the supervisor's own unit.
    service: String,
}

impl Units {
    pub async fn connect(instance: &InstanceId) -> Result<Self> {
        let mut units = Self { prefix: instance.prefix(), bus: Default::default(), service: String::new() };
        let reply = units.call_manager("GetUnitByPID", &std::process::id()).await?;
        let own_unit: OwnedObjectPath = reply.body().deserialize()?;
        units.service = units.property(own_unit.as_str(), "Unit", "Id").await?.try_into()?;
        Ok(units)
    }

    pub fn plan(&self, machine: &MachineId) -> Resource {
        Resource::new(KIND, format!("{}{machine}.scope", self.prefix))
    }

    async fn connection(&self) -> Result<Connection, CallError> {
        let mut bus = self.bus.lock().await;
        if let Some(connection) = &*bus {
            return Ok(connection.clone());
        }
        let connected = zbus::connection::Builder::system().method_timeout(TIMEOUT).build().await;
        let connection = connected.map_err(CallError::Unreachable)?;
        *bus = Some(connection.clone());
        Ok(connection)
    }

    /// Calls a method of systemd. A connection that has broken is made again by the next call.
    async fn call(
        &self,
        path: &str,
        interface: &str,
        method: &'static str,
        body: &(impl Serialize + DynamicType + Sync),
    ) -> Result<Message, CallError> {
        let connection = self.connection().await?;
        let reply = connection.call_method(Some(SYSTEMD), path, Some(interface), method, body).await;
        let was_answered = matches!(reply, Ok(_) | Err(zbus::Error::MethodError(..)));
        if !was_answered {
            *self.bus.lock().await = None;
        }
        reply.map_err(|source| CallError::Failed { method, source })
    }

    async fn call_manager(
        &self,
        method: &'static str,
        body: &(impl Serialize + DynamicType + Sync),
    ) -> Result<Message, CallError> {
        self.call(MANAGER, "org.freedesktop.systemd1.Manager", method, body).await
    }

    /// Calls the manager about a unit that may have gone. Gives `None` if systemd says that there was nothing to do.
    async fn call_unless_done(
        &self,
        method: &'static str,
        body: &(impl Serialize + DynamicType + Sync),
    ) -> Result<Option<Message>, CallError> {
        match self.call_manager(method, body).await {
            Ok(reply) => Ok(Some(reply)),
            Err(error) if error.says_already_done() => Ok(None),
            Err(error) => Err(error),
        }
    }

    async fn property(&self, path: &str, interface: &str, name: &str) -> Result<OwnedVariant> {
        let interface = format!("{SYSTEMD}.{interface}");
        let reply = self.call(path, "org.freedesktop.DBus.Properties", "Get", &(interface, name)).await?;
        Ok(reply.body().deserialize()?)
    }

    async fn find(&self, name: &str) -> Result<Option<OwnedObjectPath>> {
        let Some(reply) = self.call_unless_done("GetUnit", &name).await? else { return Ok(None) };
        Ok(Some(reply.body().deserialize()?))
    }

    /// Gives a unit's `ActiveState`, or `None` if it is absent. A unit that goes meanwhile reads as inactive.
    async fn state(&self, name: &str) -> Result<Option<String>> {
        let Some(unit) = self.find(name).await? else { return Ok(None) };
        let state = self.property(unit.as_str(), "Unit", "ActiveState").await?;
        Ok(Some(state.try_into()?))
    }

    /// Waits until the unit's state, or its absence, is what `is_wanted` accepts.
    async fn wait_for_state(&self, name: &str, is_wanted: impl Fn(Option<&str>) -> bool) -> Result<()> {
        let began = tokio::time::Instant::now();
        let mut pause = FIRST_POLL;
        loop {
            let state = self.state(name).await?;
            if is_wanted(state.as_deref()) {
                return Ok(());
            }
            if began.elapsed() > TIMEOUT {
                bail!("{name} is still {}", state.as_deref().unwrap_or("absent"));
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(SLOWEST_POLL);
        }
    }

    /// Returns once the process is in the unit, under its limits.
    pub async fn start(&self, name: &str, limits: &Limits, pid: u32) -> Result<()> {
        let properties: Vec<(&str, Variant<'_>)> = vec![
            ("Description", "Mayfly microVM".into()),
            ("Slice", SLICE.into()),
            ("PIDs", vec![pid].into()),
            ("MemoryMax", limits.memory.bytes().0.into()),
            ("MemorySwapMax", if limits.may_swap { u64::MAX } else { 0 }.into()),
            ("CPUQuotaPerSecUSec", (limits.cpu_percent * 10_000).into()),
            ("TasksMax", limits.tasks.into()),
            // Stopping is in the reverse order, so a shutdown lets the supervisor dispose of the VM first.
            ("Before", vec![self.service.as_str()].into()),
            // The reference keeps the unit, and so its CPU time, from the VMM's death until its release.
            ("AddRef", true.into()),
            ("CollectMode", "inactive-or-failed".into()),
        ];
        let auxiliary = Vec::<(&str, Vec<(&str, Variant<'_>)>)>::new();
        self.call_manager("StartTransientUnit", &(name, "fail", properties, auxiliary)).await?;
        self.wait_for_state(name, |state| state == Some("active")).await
    }

    /// Gives the processor time of a unit, which systemd knows even when the cgroup has gone with its last process.
    pub async fn cpu_time(&self, name: &str) -> Result<Duration> {
        let unit = self.find(name).await?.context("the unit is gone")?;
        match self.property(unit.as_str(), "Scope", "CPUUsageNSec").await?.try_into()? {
            u64::MAX => bail!("systemd does not know it"),
            nanoseconds => Ok(Duration::from_nanos(nanoseconds)),
        }
    }

    /// Takes over the reference that an earlier supervisor held.
    pub async fn adopt(&self, name: &str) -> Result<()> {
        self.call_manager("RefUnit", &name).await?;
        Ok(())
    }

    pub async fn is_shutting_down(&self) -> Result<bool> {
        let state: String = self.property(MANAGER, "Manager", "SystemState").await?.try_into()?;
        Ok(state == "stopping")
    }
}

fn is_stopped(state: Option<&str>) -> bool {
    matches!(state, None | Some("inactive" | "failed"))
}

#[async_trait]
impl Kind for Units {
    fn name(&self) -> &'static str {
        KIND
    }

    async fn release(&self, Resource { name, .. }: &Resource) -> Result<Gone> {
        let Some(state) = self.state(name).await? else { return Ok(Gone::AlreadyAbsent) };
        if !is_stopped(Some(&state)) {
            self.call_unless_done("StopUnit", &(name, "replace")).await?;
            // During a shutdown the stop waits its turn behind the supervisor's own, and the kill does not.
            self.call_unless_done("KillUnit", &(name, "all", libc::SIGKILL)).await?;
            self.wait_for_state(name, is_stopped).await?;
        }
        self.call_unless_done("ResetFailedUnit", name).await?;
        self.call_unless_done("UnrefUnit", name).await?;
        self.wait_for_state(name, |state| state.is_none()).await?;
        Ok(Gone::Released)
    }

    async fn observe(&self) -> Result<Vec<Resource>> {
        let any_state = Vec::<&str>::new();
        let patterns = vec![format!("{}*", self.prefix)];
        let reply = self.call_manager("ListUnitsByPatterns", &(any_state, patterns)).await?;
        let units: Vec<ListedUnit> = reply.body().deserialize()?;
        Ok(units.into_iter().map(|(name, ..)| Resource::new(KIND, name)).collect())
    }
}
