//! `mayfly stats`.

use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use futures_util::future::try_join_all;
use mayfly_types::{Code, Metrics, Sandbox, SandboxId, Shape, Status};
use serde::Serialize;
use tokio::sync::Semaphore;

use crate::client::{CallResult, Client};
use crate::commands::sandbox::list::AT_ONCE;
use crate::ui::print::{self, Printer};

/// The processors' load is measured over this long.
const SAMPLE_TIME: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Stats {
    /// [default: all that are running or paused]
    sandboxes: Vec<String>,
    /// Instead, those that have all these labels (repeatable)
    #[arg(short, long, value_name = "KEY=VALUE", conflicts_with = "sandboxes")]
    metadata: Vec<String>,
}

#[derive(Serialize)]
struct Figures {
    id: SandboxId,
    #[serde(flatten)]
    shape: Shape,
    /// One busy processor is 100.
    cpu_percent: u64,
    #[serde(flatten)]
    metrics: Metrics,
}

struct Reading {
    at: Instant,
    metrics: Metrics,
}

async fn read(client: &Client, id: &SandboxId, turns: &Semaphore) -> CallResult<Reading> {
    let _turn = turns.acquire().await;
    let metrics = client.get(&["sandboxes", id.as_str(), "metrics"]).fetch().await?;
    Ok(Reading { at: Instant::now(), metrics })
}

async fn measure(client: &Client, sandbox: Sandbox, turns: &Semaphore) -> CallResult<Figures> {
    let first = read(client, &sandbox.id, turns).await?;
    tokio::time::sleep(SAMPLE_TIME).await;
    let second = read(client, &sandbox.id, turns).await?;

    let busy_ms = second.metrics.usage.cpu_ms.saturating_sub(first.metrics.usage.cpu_ms);
    let elapsed_ms = second.at.duration_since(first.at).as_millis() as u64;
    Ok(Figures {
        id: sandbox.id,
        shape: sandbox.shape,
        cpu_percent: busy_ms * 100 / elapsed_ms,
        metrics: second.metrics,
    })
}

fn describe(all: &[Figures]) -> String {
    let row = |Figures { id, shape, cpu_percent, metrics }: &Figures| {
        let memory = metrics.guest.map_or("-".into(), |guest| guest.memory_used_bytes.to_string());
        let disk = metrics.guest.map_or("-".into(), |guest| guest.disk_used_bytes.to_string());
        [
            id.to_string(),
            format!("{cpu_percent}%"),
            format!("{memory} of {}", shape.memory_mb),
            format!("{disk} of {}", shape.disk_mb),
            metrics.usage.egress_bytes.to_string(),
            metrics.usage.ingress_bytes.to_string(),
            metrics.usage.cost_micros.to_string(),
        ]
    };
    print::table(["ID", "CPU", "MEMORY", "DISK", "SENT", "RECEIVED", "COST"], all.iter().map(row))
}

impl Stats {
    async fn chosen(&self, client: &Client) -> CallResult<Vec<Sandbox>> {
        let mut chosen: Vec<Sandbox> = Vec::new();
        for id in &self.sandboxes {
            chosen.push(client.get(&["sandboxes", id]).fetch().await?);
        }
        if self.sandboxes.is_empty() {
            chosen = client.get(&["sandboxes"]).repeated("metadata", &self.metadata).fetch().await?;
            chosen.retain(|sandbox| matches!(sandbox.status, Status::Running | Status::Paused));
        }
        Ok(chosen)
    }

    pub async fn run(self, client: &Client, out: Printer) -> Result<()> {
        let turns = Semaphore::new(AT_ONCE);
        let is_listing = self.sandboxes.is_empty();
        let is_out_of_reach = |code: Code| matches!(code, Code::NotFound | Code::SandboxEnded | Code::Forbidden);
        let measure_if_there = async |sandbox| match measure(client, sandbox, &turns).await {
            // A sandbox that nobody asked for by name may have ended, or may be somebody else's.
            Err(error) if is_listing && error.code().is_some_and(is_out_of_reach) => Ok(None),
            outcome => outcome.map(Some),
        };
        let sandboxes = self.chosen(client).await?;
        let measured = try_join_all(sandboxes.into_iter().map(measure_if_there)).await?;
        let figures: Vec<_> = measured.into_iter().flatten().collect();
        out.show(&figures, |all| describe(all))
    }
}
