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

use crate::enclosure::Limits;

pub const KIND: &str = "unit";
pub const SLICE: &str = "mayfly.slice";
const SYSTEMD: &str = "org.freedesktop.systemd1";
const MANAGER: &str = "/org/freedesktop/systemd1";
const TIMEOUT: Duration = Duration::from_secs(15);

/// As `ListUnitsByPatterns` gives it. The first field is its name.
type Listed = (String, String, String, String, String, String, OwnedObjectPath, u32, String, OwnedObjectPath);

pub struct Units {
    prefix: String,
    bus: tokio::sync::Mutex<Option<Connection>>,
    /// The supervisor's own unit.
    service: String,
}

impl Units {
    pub async fn connect(instance: &InstanceId) -> Result<Self> {
        let units = Self { prefix: instance.prefix(), bus: Default::default(), service: String::new() };
        let own: OwnedObjectPath = units.manage("GetUnitByPID", &std::process::id()).await?.body().deserialize()?;
        let service = units.property(own.as_str(), "Unit", "Id").await?.try_into()?;
        Ok(Self { service, ..units })
    }

    pub fn plan(&self, machine: &MachineId) -> Resource {
        Resource::new(KIND, format!("{}{machine}.scope", self.prefix))
    }

    /// A connection that has broken is made again by the next call.
    async fn call(
        &self,
        path: &str,
        interface: &str,
        method: &str,
        body: &(impl Serialize + DynamicType + Sync),
    ) -> Result<Message> {
        let bus = match &mut *self.bus.lock().await {
            Some(bus) => bus.clone(),
            none => {
                let bus = zbus::connection::Builder::system().method_timeout(TIMEOUT).build().await;
                none.insert(bus.context("cannot reach systemd on the system bus")?).clone()
            }
        };
        let reply = bus.call_method(Some(SYSTEMD), path, Some(interface), method, body).await;
        if reply.as_ref().is_err_and(|error| !matches!(error, zbus::Error::MethodError(..))) {
            *self.bus.lock().await = None;
        }
        reply.with_context(|| format!("systemd's {method} failed"))
    }

    async fn manage(&self, method: &str, body: &(impl Serialize + DynamicType + Sync)) -> Result<Message> {
        self.call(MANAGER, "org.freedesktop.systemd1.Manager", method, body).await
    }

    async fn property(&self, path: &str, interface: &str, name: &str) -> Result<OwnedVariant> {
        let reply = self
            .call(path, "org.freedesktop.DBus.Properties", "Get", &(format!("{SYSTEMD}.{interface}"), name))
            .await?;
        Ok(reply.body().deserialize()?)
    }

    async fn find(&self, name: &str) -> Result<Option<OwnedObjectPath>> {
        let reply = unless_done(self.manage("GetUnit", &name).await)?;
        Ok(reply.map(|reply| reply.body().deserialize()).transpose()?)
    }

    /// A unit that goes between the two calls reads as inactive.
    async fn state(&self, name: &str) -> Result<Option<String>> {
        let Some(unit) = self.find(name).await? else { return Ok(None) };
        Ok(Some(self.property(unit.as_str(), "Unit", "ActiveState").await?.try_into()?))
    }

    /// Waits until the unit's state, or its absence, is what `is_done` wants.
    async fn settle(&self, name: &str, is_done: impl Fn(Option<&str>) -> bool) -> Result<()> {
        let began = tokio::time::Instant::now();
        let mut pause = Duration::from_millis(1);
        loop {
            let state = self.state(name).await?;
            if is_done(state.as_deref()) {
                return Ok(());
            } else if began.elapsed() > TIMEOUT {
                bail!("{name} is still {}", state.as_deref().unwrap_or("absent"));
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(100));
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
        self.manage("StartTransientUnit", &(name, "fail", properties, auxiliary)).await?;
        self.settle(name, |state| state == Some("active")).await
    }

    /// For a unit whose cgroup has gone with its last process.
    pub async fn cpu_time(&self, name: &str) -> Result<Duration> {
        let unit = self.find(name).await?.context("the unit is gone")?;
        match self.property(unit.as_str(), "Scope", "CPUUsageNSec").await?.try_into()? {
            u64::MAX => bail!("systemd does not know it"),
            nanoseconds => Ok(Duration::from_nanos(nanoseconds)),
        }
    }

    /// Takes over the reference that an earlier supervisor held.
    pub async fn adopt(&self, name: &str) -> Result<()> {
        self.manage("RefUnit", &name).await.map(drop)
    }

    pub async fn is_shutting_down(&self) -> Result<bool> {
        Ok(String::try_from(self.property(MANAGER, "Manager", "SystemState").await?)? == "stopping")
    }
}

/// Passes over the errors which say that there was nothing to do.
fn unless_done(result: Result<Message>) -> Result<Option<Message>> {
    let is_done = |error: &anyhow::Error| {
        matches!(error.downcast_ref(), Some(zbus::Error::MethodError(name, ..))
            if [".NoSuchUnit", ".NoSuchProcess", ".NotReferenced"].iter().any(|end| name.as_str().ends_with(end)))
    };
    result.map(Some).or_else(|error| if is_done(&error) { Ok(None) } else { Err(error) })
}

#[async_trait]
impl Kind for Units {
    fn name(&self) -> &'static str {
        KIND
    }

    async fn release(&self, Resource { name, .. }: &Resource) -> Result<Gone> {
        let Some(state) = self.state(name).await? else { return Ok(Gone::AlreadyAbsent) };
        if !matches!(&*state, "inactive" | "failed") {
            unless_done(self.manage("StopUnit", &(name, "replace")).await)?;
            // During a shutdown the stop waits its turn behind the supervisor's own, and this does not.
            unless_done(self.manage("KillUnit", &(name, "all", libc::SIGKILL)).await)?;
            self.settle(name, |state| matches!(state, None | Some("inactive" | "failed"))).await?;
        }
        unless_done(self.manage("ResetFailedUnit", name).await)?;
        unless_done(self.manage("UnrefUnit", name).await)?;
        self.settle(name, |state| state.is_none()).await.map(|()| Gone::Released)
    }

    async fn observe(&self) -> Result<Vec<Resource>> {
        let wanted = (Vec::<&str>::new(), vec![format!("{}*", self.prefix)]);
        let units: Vec<Listed> = self.manage("ListUnitsByPatterns", &wanted).await?.body().deserialize()?;
        Ok(units.into_iter().map(|unit| Resource::new(KIND, unit.0)).collect())
    }
}
