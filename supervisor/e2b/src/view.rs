//! A sandbox as E2B describes one.

use std::time::Duration;

use jiff::Timestamp;
use mayfly_catalog::Class;
use mayfly_tenancy::Need;
use mayfly_types::{Egress, Result, Sandbox, Status, Visibility};
use serde_json::{Value, json};

use crate::auth::Who;
use crate::tokens::Purpose;
use crate::{ENVD_VERSION, network};

/// Python's parser takes no more than microseconds.
pub fn time(at: Timestamp) -> String {
    format!("{at:.3}")
}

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
    /// For one that was not made here, the earliest that it can idle out.
    pub fn end_of(&self, sandbox: &Sandbox) -> Timestamp {
        let since = self.core.sandboxes.timer(&sandbox.id).unwrap_or_else(|| self.core.now());
        (since + Duration::from_secs(sandbox.ttl_seconds)).min(sandbox.expires_at.unwrap_or(Timestamp::MAX))
    }

    /// All that an SDK needs to use it. A key that can only read gets no token.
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
                let catalog = &self.core.catalog;
                let org = &self.caller.org.id;
                match catalog.find(org, Class::Hibernated, sandbox.id.as_str()).await {
                    // It has woken meanwhile.
                    Err(error) if error.code == mayfly_types::Code::NotFound => None,
                    found => found?.expires_at(),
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
