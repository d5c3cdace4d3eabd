//! A sandbox as E2B describes one.

use std::time::Duration;

use jiff::Timestamp;
use mayfly_tenancy::Need;
use mayfly_types::{Egress, Result, Sandbox, Status, Visibility};
use serde_json::{Value, json};

use crate::control::auth::Who;
use crate::control::network;
use crate::state::tokens::Purpose;
use crate::wire::values::{ENVD_VERSION, time};

/// Lays the fields of `more` over those of `object`.
pub fn with(mut object: Value, more: Value) -> Value {
    if let (Some(object), Value::Object(more)) = (object.as_object_mut(), more) {
        object.extend(more);
    }
    object
}

pub fn state(sandbox: &Sandbox) -> &'static str {
    if matches!(sandbox.status, Status::Paused | Status::Hibernated) { "paused" } else { "running" }
}

fn identity(sandbox: &Sandbox) -> Value {
    json!({
        "sandboxID": sandbox.id, "templateID": sandbox.template, "alias": sandbox.template, "clientID": "mayfly",
        "envdVersion": ENVD_VERSION, "cpuCount": sandbox.shape.cpu, "memoryMB": sandbox.shape.memory_mb,
    })
}

impl Who {
    /// Gives when a sandbox ends. For one that was made through /v1, that is the earliest that it can idle out.
    pub fn end_of(&self, sandbox: &Sandbox) -> Timestamp {
        let since = self.core.host.leases.timer_started_at(&sandbox.id).unwrap_or_else(|| self.core.now());
        (since + Duration::from_secs(sandbox.ttl_seconds)).min(sandbox.expires_at.unwrap_or(Timestamp::MAX))
    }

    /// Gives all that an SDK needs to use a sandbox. A key that can only read gets no token.
    pub fn handle(&self, sandbox: &Sandbox) -> Value {
        let mut handle = identity(sandbox);
        if self.caller.require(Need::Use).is_ok() {
            let token = |purpose| self.core.tokens.issue(purpose, sandbox.id.as_str(), &self.caller.key.id).into();
            self.core.note_holder(&sandbox.id, &self.caller.key.id);
            handle["envdAccessToken"] = token(Purpose::Access);
            // It may have an interpreter, whose port is never public.
            if sandbox.previews == Visibility::Private || sandbox.template != mayfly_types::DEFAULT_TEMPLATE {
                handle["trafficAccessToken"] = token(Purpose::Traffic);
            }
        }
        handle
    }

    pub async fn listed(&self, sandbox: &Sandbox) -> Result<Value> {
        let expires_at = match sandbox.keep_hibernated_seconds.filter(|_| sandbox.status == Status::Hibernated) {
            Some(_) => {
                match self.core.host.leases.hibernation_expiry(&self.caller.org.id, &sandbox.id).await {
                    // It has woken meanwhile.
                    Err(error) if error.code == mayfly_types::Code::NotFound => None,
                    found => found?,
                }
            }
            None => None,
        };
        let mounts: Vec<_> =
            sandbox.volumes.iter().map(|mount| json!({"name": mount.name, "path": mount.path})).collect();
        let more = json!({
            "startedAt": time(sandbox.created_at), "endAt": time(self.end_of(sandbox)), "state": state(sandbox),
            "diskSizeMB": sandbox.shape.disk_mb, "metadata": sandbox.metadata, "volumeMounts": mounts,
            "pausedRetentionSeconds": sandbox.keep_hibernated_seconds, "expiresAt": expires_at.map(time),
        });
        Ok(with(identity(sandbox), more))
    }

    pub async fn detail(&self, sandbox: &Sandbox) -> Result<Value> {
        let on_timeout = if sandbox.persistent { "pause" } else { "kill" };
        let mut more = json!({
            "allowInternetAccess": sandbox.network.egress != Egress::None,
            "network": network::describe(sandbox),
            "lifecycle": {"onTimeout": on_timeout, "autoResume": sandbox.lease.is_none_or(|lease| lease.wakes_on_use)},
        });
        if state(sandbox) == "paused" {
            more["pauseMode"] = if sandbox.wakes_cold { "filesystem" } else { "full" }.into();
        }
        Ok(with(with(self.listed(sandbox).await?, self.handle(sandbox)), more))
    }
}
