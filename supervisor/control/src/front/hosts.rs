//! The operator's calls about the fleet: its hosts, their drains, tokens, health and metrics.

use axum::Json;
use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::future::join_all;
use mayfly_tenancy::{Caller, Need};
use mayfly_types::{Check, Code, Drain, Error, FleetHost, HostState, Result, SetDrain, Verdict, limits, wire_name};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::db::connection::{begin, commit};
use crate::db::{directory, hosts};
use crate::front::head::Head;
use crate::front::route::Operation;
use crate::members::enrolment;
use crate::model::host::Host;
use crate::operations::loss;
use crate::state::control::Control;

async fn read<T: DeserializeOwned>(body: Body) -> Result<T> {
    mayfly_body::parse_json(&mayfly_body::whole(body, limits::JSON_BODY_BYTES).await?)
}

pub async fn operate(head: &Head<'_>, caller: &Caller, operation: Operation<'_>, body: Body) -> Result<Response> {
    let control = head.control;
    caller.require(if head.parts.method.is_safe() { Need::Monitor } else { Need::Operate })?;
    match operation {
        Operation::Metrics => metrics(control).await,
        Operation::Doctor => doctor(head).await,
        Operation::Hosts => Ok(Json(hosts::describe(&control.db().await?, None).await?).into_response()),
        Operation::DrainOfAll => drain_of_all(control).await,
        Operation::DrainAll => {
            set_drain(control, caller, None, read(body).await?).await?;
            drain_of_all(control).await
        }
        Operation::Drain(name) => {
            let request = read(body).await?;
            let host = hosts::called(&control.db().await?, name).await?;
            set_drain(control, caller, Some(&host), request).await?;
            describe(control, &host.id).await
        }
        Operation::DeclareLost(name) => describe(control, &loss::declare_lost(control, caller, name).await?.id).await,
        Operation::Remove(name) => {
            loss::remove(control, caller, name).await.map(|()| StatusCode::NO_CONTENT.into_response())
        }
        Operation::CreateToken => {
            Ok(Json(enrolment::create_token(control, caller, read(body).await?).await?).into_response())
        }
        Operation::RevokeToken(id) => {
            enrolment::revoke_token(control, caller, id).await.map(|()| StatusCode::NO_CONTENT.into_response())
        }
    }
}

async fn describe(control: &Control, id: &str) -> Result<Response> {
    let host = hosts::describe(&control.db().await?, Some(id)).await?.pop();
    Ok(Json(host.ok_or_else(|| Code::NotFound.with("the host has just been removed"))?).into_response())
}

/// Sets the drain mode of one host, or of all.
async fn set_drain(
    control: &Control,
    caller: &Caller,
    only: Option<&Host>,
    SetDrain { draining }: SetDrain,
) -> Result<()> {
    let mut connection = control.db().await?;
    let db = begin(&mut connection).await?;
    hosts::set_draining(&db, only.map(|host| host.id.as_str()), draining).await?;
    let subject = only.map_or("fleet", |host| &host.name);
    control.log(&db, Some(caller), "host.drain_changed", subject, json!({"draining": draining})).await?;
    commit(db).await
}

async fn drain_of_all(control: &Control) -> Result<Response> {
    let db = control.db().await?;
    let mut all = hosts::describe(&db, None).await?;
    all.retain(|host| host.status != HostState::Lost);
    let drain = Drain {
        draining: !all.is_empty() && all.iter().all(|host| host.draining),
        sandboxes: all.iter().map(|host| host.sandboxes).sum(),
        persistent: directory::count_moving_on_drain(&db).await?,
    };
    Ok(Json(drain).into_response())
}

/// The fleet is ready while any host takes new sandboxes.
pub async fn ready(control: &Control) -> Result<Response> {
    match hosts::readiest(&control.db().await?).await? {
        Some(open) if open.host.is_open => Ok(Json(open.report.ready).into_response()),
        Some(closed) if closed.host.is_draining || closed.report.is_draining => {
            Err(Code::HostDraining.with("every host is draining for maintenance, and takes no new sandboxes"))
        }
        _ => Err(Code::NotReady.with("the fleet has no host that is ready")),
    }
}

/// Gives the checks of every host, each under its host's name.
async fn doctor(head: &Head<'_>) -> Result<Response> {
    let members = hosts::members(&head.control.db().await?).await?;
    let answers = join_all(Vec::from_iter(members.iter().map(|host| head.ask::<Vec<Check>>(host)))).await;
    let mut all = Vec::new();
    for (host, answer) in members.iter().zip(answers) {
        let checks = answer.unwrap_or_else(|error| vec![Check::new("contact", Verdict::Failed, error)]);
        all.extend(checks.into_iter().map(|check| Check { name: format!("{}: {}", host.name, check.name), ..check }));
    }
    Ok(Json(all).into_response())
}

/// A figure that each host has.
struct HostGauge {
    name: &'static str,
    help: &'static str,
    read: fn(&FleetHost) -> u64,
}

const HOST_GAUGES: [HostGauge; 5] = [
    HostGauge { name: "host_draining", help: "Whether a host is being drained", read: |host| host.draining.into() },
    HostGauge { name: "host_sandboxes", help: "Sandboxes that have a machine", read: |host| host.sandboxes },
    HostGauge {
        name: "host_promised_memory_bytes",
        help: "Memory promised to sandboxes",
        read: |host| host.promised_memory_mb.bytes().0,
    },
    HostGauge { name: "host_at_risk", help: "Things that would be lost with a host", read: |host| host.at_risk },
    HostGauge {
        name: "host_pending_orders",
        help: "Orders that a host has yet to carry out",
        read: |host| host.pending_orders,
    },
];

async fn metrics(control: &Control) -> Result<Response> {
    type Labelled = Family<[(&'static str, String); 1], Gauge>;
    let all = hosts::describe(&control.db().await?, None).await?;
    let mut registry = Registry::with_prefix("mayfly_fleet");

    let by_status = Labelled::default();
    for status in [HostState::Ready, HostState::Unreachable, HostState::Lost] {
        let count = all.iter().filter(|host| host.status == status).count();
        by_status.get_or_create(&[("status", wire_name(&status))]).set(count as i64);
    }
    registry.register("hosts", "Hosts by their status", by_status);
    for HostGauge { name, help, read } in HOST_GAUGES {
        let by_host = Labelled::default();
        for host in &all {
            // The encoder does not escape a label's value.
            by_host.get_or_create(&[("host", host.name.escape_default().to_string())]).set(read(host) as i64);
        }
        registry.register(name, help, by_host);
    }
    registry.register("placement_seconds", "Time to compare some hosts for a sandbox", control.stats.placement.clone());
    registry.register("lookup_seconds", "Time to find a sandbox in the directory", control.stats.lookup.clone());

    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).map_err(Error::internal)?;
    Ok(([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text).into_response())
}
