//! Running an appliance without a shell. These routes work even when no sandbox can be created.

use axum::body::Body;

use axum::response::Response;

use mayfly_types::appliance::{
    HostChange, HostConfigText, HostStatus, JournalFilter, Order, Reboot, Reset, UpdateOptions,
};
use mayfly_types::{Code, Reason, limits};
use serde_json::json;

use crate::host_agent;
use crate::http::auth::{Look, Monitor, Operate, Who};
use crate::http::extract::{Json, Query};
use crate::http::reply::{self, Result};

const TEXT: &str = "text/plain; charset=utf-8";
const LINES: std::ops::RangeInclusive<u64> = 0..=1_000_000;

type Changed = Result<axum::Json<HostChange>>;

impl<G> Who<G> {
    async fn download(&self, order: Order, content_type: &'static str) -> Result<Response> {
        Ok(reply::streamed(content_type, self.backend.order(&order).await?.download().await?))
    }

    /// The change has been made, so failing to log it does not fail the call.
    async fn logged(&self, action: &'static str, change: HostChange) -> Changed {
        if let Err(error) = self.tenancy.log(&self.caller, action, "host", json!(change)).await {
            tracing::error!(action, "cannot record an event: {error}");
        }
        Ok(axum::Json(change))
    }

    async fn change(&self, action: &'static str, order: Order) -> Changed {
        self.logged(action, self.backend.order(&order).await?.answer().await?).await
    }

    fn require_idle(&self, Reboot { interrupt }: Reboot) -> Result<()> {
        self.backend.require_appliance()?;
        let Ok(admin) = self.backend.admin() else { return Ok(()) };
        let left = admin.drain_state();
        let count = left.sandboxes - left.persistent;
        if count > 0 && !interrupt {
            let why = format!(
                "a reboot would destroy the sandboxes that run ({count}): drain the host first, or ask to `interrupt` them"
            );
            return Err(Code::Conflict.with(why).into());
        }
        Ok(())
    }
}

/// Describe the appliance, as its console does.
#[utoipa::path(get, path = "/v1/host", responses((status = 200, description = "Its state", body = HostStatus)))]
pub async fn host_status(who: Who<Monitor>) -> Result<axum::Json<HostStatus>> {
    Ok(axum::Json(who.backend.order(&Order::Status).await?.answer().await?))
}

/// Read the appliance's journal.
#[utoipa::path(get, path = "/v1/host/logs", params(JournalFilter),
    responses((status = 200, description = "Lines of text", content_type = "text/plain")))]
pub async fn host_logs(who: Who<Operate>, Query(filter): Query<JournalFilter>) -> Result<Response> {
    let lines = filter.lines.unwrap_or(200);
    let JournalFilter { unit, sandbox, follow, .. } = filter;
    limits::within("lines", lines, LINES)?;
    for (name, value) in [("unit", &unit), ("sandbox", &sandbox)] {
        if let Some(value) = value {
            limits::filled(name, value, limits::NAME_BYTES)?;
        }
    }
    who.download(Order::Journal { unit, sandbox, lines, follow }, TEXT).await
}

/// Read the appliance's configuration, less its secrets.
#[utoipa::path(get, path = "/v1/host/config", responses((status = 200, description = "The configuration", body = HostConfigText)))]
pub async fn host_config(who: Who<Operate>) -> Result<axum::Json<HostConfigText>> {
    Ok(axum::Json(HostConfigText { toml: who.backend.order(&Order::Config).await?.answer().await?, signature: None }))
}

/// Replace the appliance's configuration. A bad one changes nothing.
#[utoipa::path(put, path = "/v1/host/config", request_body = HostConfigText,
    responses((status = 200, description = "It is being applied", body = HostChange)))]
pub async fn set_host_config(who: Who<Operate>, Json(request): Json<HostConfigText>) -> Changed {
    who.change("host.configured", Order::SetConfig(request)).await
}

/// Export the appliance's own certificate authority.
#[utoipa::path(get, path = "/v1/host/ca", responses((status = 200, description = "In PEM", content_type = "application/x-pem-file")))]
pub async fn host_ca(who: Who<Look>) -> Result<Response> {
    who.download(Order::Authority, "application/x-pem-file").await
}

/// Read the key that opens the encrypted data partition when the TPM does not.
#[utoipa::path(get, path = "/v1/host/recovery-key", responses((status = 200, description = "The key", content_type = "text/plain")))]
pub async fn recovery_key(who: Who<Operate>) -> Result<Response> {
    let key = who.download(Order::RecoveryKey, TEXT).await?;
    who.tenancy.log(&who.caller, "host.recovery_key_read", "host", json!({})).await?;
    Ok(key)
}

/// Install a signed bundle beside the running version. The next boot tries it.
#[utoipa::path(post, path = "/v1/host/update", params(UpdateOptions), request_body(content_type = "application/octet-stream"),
    responses((status = 200, description = "It is installed", body = HostChange)))]
pub async fn update(who: Who<Operate>, Query(options): Query<UpdateOptions>, body: Body) -> Changed {
    host_agent::require_bounded(&body)?;
    let hibernated = match who.backend.admin() {
        Ok(admin) if !options.strand => admin.resumable_after_reboot().await?,
        _ => Vec::new(),
    };
    who.logged(
        "host.updated",
        who.backend.order(&Order::Update { force: options.force, hibernated }).await?.upload(body).await?,
    )
    .await
}

/// Add a built-in template from its signed pack.
#[utoipa::path(post, path = "/v1/host/packs", request_body(content_type = "application/octet-stream"),
    responses((status = 200, description = "It is stored", body = HostChange)))]
pub async fn add_pack(who: Who<Operate>, body: Body) -> Changed {
    host_agent::require_bounded(&body)?;
    let change = who.backend.order(&Order::AddPack).await?.upload(body).await?;
    who.logged("host.pack_added", change).await
}

/// Remove a pack that was added.
#[utoipa::path(delete, path = "/v1/host/packs/{name}", params(("name" = String, Path, description = "Its template")),
    responses((status = 200, description = "It is removed", body = HostChange)))]
pub async fn remove_pack(who: Who<Operate>) -> Changed {
    who.change("host.pack_removed", Order::RemovePack { template: who.name.clone() }).await
}

/// Reboot into the version before.
#[utoipa::path(post, path = "/v1/host/rollback", request_body = Reboot, responses((status = 200, description = "It is rebooting", body = HostChange)))]
pub async fn rollback(who: Who<Operate>, Json(request): Json<Reboot>) -> Changed {
    who.require_idle(request)?;
    who.change("host.rolled_back", Order::Rollback).await
}

/// Reboot the appliance.
#[utoipa::path(post, path = "/v1/host/reboot", request_body = Reboot, responses((status = 200, description = "It is rebooting", body = HostChange)))]
pub async fn reboot(who: Who<Operate>, Json(request): Json<Reboot>) -> Changed {
    who.require_idle(request)?;
    who.change("host.rebooted", Order::Reboot).await
}

/// Destroy every sandbox, then erase the data partition and reboot.
#[utoipa::path(post, path = "/v1/host/reset", request_body = Reset, responses((status = 200, description = "It is rebooting", body = HostChange)))]
pub async fn reset(who: Who<Operate>, Json(request): Json<Reset>) -> Changed {
    who.backend.order(&Order::Reset { request: request.clone(), go: false }).await?.answer::<HostChange>().await?;
    if let Ok(admin) = who.backend.admin() {
        admin.set_draining(&who.caller, true).await?;
        admin.end_all(Reason::HostShutdown).await;
        if let Err(error) = admin.empty_bucket(&who.caller).await {
            tracing::warn!("cannot empty the bucket: {error}");
        }
    }
    if !request.force
        && let left @ 1.. = who.backend.records.external_resources_left().await?
    {
        let why = format!(
            "a reset would forget outside resources that are still there ({left}): see `mayfly audit`, or `force` it"
        );
        return Err(Code::Conflict.with(why).into());
    }
    who.change("host.reset", Order::Reset { request, go: true }).await
}

/// Collect what is needed to find a fault. It holds no secret and nothing from inside a guest.
#[utoipa::path(get, path = "/v1/host/support-bundle", responses((status = 200, description = "A .tar.zst", content_type = "application/zstd")))]
pub async fn support_bundle(who: Who<Operate>) -> Result<Response> {
    who.backend.require_appliance()?;
    let supervisor = match who.backend.admin() {
        Ok(admin) => {
            json!({"doctor": admin.doctor().await, "audit": admin.audit().await, "metrics": admin.scrape()})
        }
        Err(error) => json!(error),
    };
    who.download(Order::SupportBundle(supervisor), "application/zstd").await
}
