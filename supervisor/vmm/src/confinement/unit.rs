//! A transient systemd scope for each machine, and the resource kind for it.
//!
//! A scope, not a service: the VMM is forked and confined just as it is without systemd, and inherits its descriptors.
//!
//! dbus-daemon has two limits that a full host would meet. A connection may await 128 replies, so calls take turns. It
//! may have 512 match rules, and each reference to a unit costs systemd one of its own, so few units are referenced.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use mayfly_ledger::resource::{Gone, Kind, Resource};
use mayfly_types::{InstanceId, MachineId};
use mayfly_util::lock;
use serde::Serialize;
use tokio::sync::Semaphore;
use zbus::{Connection, DynamicType, Message, OwnedObjectPath, OwnedVariant, Variant};

use super::limits::Limits;

pub const KIND: &str = "unit";
pub const SLICE: &str = "mayfly.slice";
const SYSTEMD: &str = "org.freedesktop.systemd1";
const MANAGER: &str = "/org/freedesktop/systemd1";
const TIMEOUT: Duration = Duration::from_secs(15);
/// An adoption that takes too long ends its sandbox, and a reference is not worth that.
const REFERENCE_TIMEOUT: Duration = Duration::from_secs(5);
/// This is half of dbus-daemon's limit, since a call that was given up counts there until it is answered.
const CALLS_AT_ONCE: usize = 64;
/// How many units are started or released at once. Each is polled, and more polls would only slow systemd down.
const CHANGES_AT_ONCE: usize = 16;
/// This leaves most of systemd's match rules to its other clients. With none left, it is thrown off the bus.
const MAX_REFERENCES: usize = 128;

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
    #[error("no more calls to systemd are taken")]
    Closed(#[from] tokio::sync::AcquireError),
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
    calls: Semaphore,
    changes: Semaphore,
    /// The units that this supervisor has started or adopted, and not yet released.
    held: Mutex<HashSet<String>>,
    /// Those of them to which it may have a reference.
    referenced: Mutex<HashSet<String>>,
}

impl Units {
    pub async fn connect(instance: &InstanceId) -> Result<Self> {
        let mut units = Self {
            prefix: instance.prefix(),
            bus: Default::default(),
            service: String::new(),
            calls: Semaphore::new(CALLS_AT_ONCE),
            changes: Semaphore::new(CHANGES_AT_ONCE),
            held: Mutex::default(),
            referenced: Mutex::default(),
        };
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
        let _turn = self.calls.acquire().await?;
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
            ("CollectMode", "inactive-or-failed".into()),
        ];
        let auxiliary = Vec::<(&str, Vec<(&str, Variant<'_>)>)>::new();
        let _turn = self.changes.acquire().await?;
        self.call_manager("StartTransientUnit", &(name, "fail", properties, auxiliary)).await?;
        lock(&self.held).insert(name.into());
        self.wait_for_state(name, |state| state == Some("active")).await
    }

    /// Gives the processor time of a unit, which outlasts its cgroup for as long as the unit is referenced.
    pub async fn cpu_time(&self, name: &str) -> Result<Duration> {
        let unit = self.find(name).await?.context("the unit is gone")?;
        match self.property(unit.as_str(), "Scope", "CPUUsageNSec").await?.try_into()? {
            u64::MAX => bail!("systemd does not know it"),
            nanoseconds => Ok(Duration::from_nanos(nanoseconds)),
        }
    }

    /// Takes over a unit from an earlier supervisor.
    ///
    /// Its VMM is no child of this one, so only a reference keeps its last processor time if it dies. A unit that gets
    /// none works just as well, and is then billed up to its last reading.
    pub async fn adopt(&self, name: &str) {
        lock(&self.held).insert(name.into());
        if !self.claim_reference(name) {
            return;
        }
        match tokio::time::timeout(REFERENCE_TIMEOUT, self.call_manager("RefUnit", &name)).await {
            Ok(Ok(_)) => {}
            Ok(Err(error)) => tracing::warn!("cannot take a reference to {name}: {:#}", anyhow::Error::from(error)),
            Err(_) => tracing::warn!("cannot take a reference to {name}: systemd does not answer"),
        }
    }

    fn claim_reference(&self, name: &str) -> bool {
        let mut referenced = lock(&self.referenced);
        referenced.len() < MAX_REFERENCES && referenced.insert(name.into())
    }

    /// Stops a unit that is in this state, and waits until systemd has forgotten it.
    async fn remove(&self, name: &str, state: &str) -> Result<()> {
        if !is_stopped(Some(state)) {
            self.call_unless_done("StopUnit", &(name, "replace")).await?;
            // During a shutdown the stop waits its turn behind the supervisor's own, and the kill does not.
            self.call_unless_done("KillUnit", &(name, "all", libc::SIGKILL)).await?;
            self.wait_for_state(name, is_stopped).await?;
        }
        self.call_unless_done("ResetFailedUnit", &name).await?;
        if lock(&self.referenced).contains(name) {
            self.call_unless_done("UnrefUnit", &name).await?;
        }
        self.wait_for_state(name, |state| state.is_none()).await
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
        let _turn = self.changes.acquire().await?;
        let state = self.state(name).await?;
        if let Some(state) = &state {
            self.remove(name, state).await?;
        }
        lock(&self.referenced).remove(name);
        // systemd removes a scope by itself once its VMM has been released.
        let was_held = lock(&self.held).remove(name);
        Ok(if state.is_some() || was_held { Gone::Released } else { Gone::AlreadyAbsent })
    }

    async fn observe(&self) -> Result<Vec<Resource>> {
        let any_state = Vec::<&str>::new();
        let patterns = vec![format!("{}*", self.prefix)];
        let reply = self.call_manager("ListUnitsByPatterns", &(any_state, patterns)).await?;
        let units: Vec<ListedUnit> = reply.body().deserialize()?;
        Ok(units.into_iter().map(|(name, ..)| Resource::new(KIND, name)).collect())
    }
}
