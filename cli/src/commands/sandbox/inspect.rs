//! `mayfly inspect`.

use anyhow::Result;
use jiff::Timestamp;
use mayfly_types::{Mount, Sandbox, Shape, wire_name};

use crate::client::Client;
use crate::commands::sandbox::{list, timers};
use crate::ui::print::{self, Printer};

pub async fn inspect(client: &Client, out: Printer, id: &str) -> Result<()> {
    let sandbox: Sandbox = client.get(&["sandboxes", id]).fetch().await?;
    let idle_seconds = if out.json { None } else { timers::idle_seconds(client, &sandbox).await? };
    out.show(&sandbox, |sandbox| describe(sandbox, idle_seconds))
}

fn describe_mount(Mount { name, path, read_only, size_mb, copy }: &Mount) -> String {
    let copy = if *copy { "a copy of " } else { "" };
    let read_only = if *read_only { ", read-only" } else { "" };
    format!("{copy}{name} at {path}, {size_mb}{read_only}")
}

fn describe(sandbox: &Sandbox, idle_seconds: Option<u64>) -> String {
    let Shape { cpu, memory_mb, disk_mb } = sandbox.shape;
    let version = sandbox.template_digest.as_ref().map(|digest| format!("@{digest}")).unwrap_or_default();
    let on_idle = if sandbox.persistent { "hibernated" } else { "destroyed" };
    let on_idle = format!("{on_idle} after {}", print::length(sandbox.ttl_seconds));
    let heartbeat =
        sandbox.heartbeat_seconds.map(|seconds| format!("destroyed after {} without one", print::length(seconds)));
    let network = format!("{} {}", wire_name(&sandbox.network.egress), sandbox.network.allow.join(" "));
    let connections: Vec<_> = sandbox.connections.iter().map(|grant| grant.name.as_str()).collect();

    let facts = [
        ("Id", sandbox.id.to_string()),
        ("Name", sandbox.name.clone().unwrap_or_default()),
        ("Status", list::status(sandbox)),
        ("Owner", sandbox.owner.clone()),
        ("Host", sandbox.host.clone().unwrap_or_default()),
        ("Template", format!("{}{version}", sandbox.template)),
        ("From snapshot", sandbox.from_snapshot.clone().unwrap_or_default()),
        ("Forked from", sandbox.forked_from.as_ref().map(ToString::to_string).unwrap_or_default()),
        ("Size", format!("{cpu} CPU, {memory_mb} of memory, {disk_mb} of disk")),
        ("User", sandbox.run_as.user.clone().unwrap_or_default()),
        ("Directory", sandbox.run_as.workdir.clone().unwrap_or_default()),
        ("Created", print::time(sandbox.created_at)),
        ("Boot", list::boot(sandbox)),
        ("Idle", idle_seconds.map(print::length).unwrap_or_default()),
        ("When idle", on_idle),
        ("Lifetime ends", sandbox.expires_at.map(print::time).unwrap_or_default()),
        ("Heartbeat", heartbeat.unwrap_or_default()),
        ("Expires", timers::expiry(sandbox, idle_seconds, Timestamp::now())),
        ("Network", network),
        ("Previews", wire_name(&sandbox.previews)),
        ("Connections", connections.join(", ")),
        ("Database", sandbox.database.as_ref().map(|database| database.id.clone()).unwrap_or_default()),
        ("Models", sandbox.models.join(", ")),
        ("Budget", sandbox.max_cost_micros.map(|budget| budget.to_string()).unwrap_or_default()),
    ];
    let volumes = sandbox.volumes.iter().map(|mount| ("Volume", describe_mount(mount)));
    let labels = sandbox.metadata.iter().map(|(key, value)| ("Label", format!("{key}={value}")));
    print::facts(facts.into_iter().chain(volumes).chain(labels))
}
