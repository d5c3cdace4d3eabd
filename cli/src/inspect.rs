//! Receipts, the audit, drain mode and the doctor.

use anyhow::Result;
use clap::Args;
use jiff::Timestamp;
use mayfly_types::{
    Audit, Check, Code, Drain, Finding, Ready, Receipt, Repair, ResourceOutcome, SetDrain, Verdict, wire_name,
};
use reqwest::Method;

use crate::client::{Client, code_of};
use crate::print::{self, Printer};

/// A time, a day (in UTC), or how long ago.
pub fn moment(text: &str) -> Result<Timestamp> {
    let ago = || {
        Timestamp::now().checked_sub(text.parse::<jiff::Span>().ok()?.to_duration(jiff::civil::Date::ZERO).ok()?).ok()
    };
    let parsed = text.parse().or_else(|_| format!("{text}T00:00:00Z").parse()).ok().or_else(ago);
    parsed.ok_or_else(|| anyhow::anyhow!("expected a time such as 2027-01-31T09:00:00Z, 2027-01-31 or 2h"))
}

#[derive(Args)]
pub struct Period {
    /// From this time, day, or long ago (such as 2h or 7d)
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    since: Option<Timestamp>,
    /// Up to this
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    until: Option<Timestamp>,
}

impl Period {
    pub fn query(&self) -> Vec<(&'static str, Timestamp)> {
        [("since", self.since), ("until", self.until)].into_iter().filter_map(|(name, at)| Some((name, at?))).collect()
    }
}

#[derive(Args)]
pub struct Receipts {
    #[arg(conflicts_with_all = ["since", "until", "metadata"])]
    sandbox: Option<String>,
    #[command(flatten)]
    period: Period,
    /// Only those with this label (repeatable)
    #[arg(short, long, value_name = "KEY=VALUE")]
    metadata: Vec<String>,
}

impl Receipts {
    pub async fn run(self, client: &Client, out: Printer) -> Result<()> {
        if let Some(id) = self.sandbox {
            return out.show(&client.get(&["sandboxes", &id, "receipt"]).fetch().await?, describe_receipt);
        }
        let call = client.get(&["receipts"]).query(&self.period.query()).repeated("metadata", &self.metadata);
        let row = |receipt: &Receipt| {
            let status = wire_name(&receipt.status);
            let reason = wire_name(&receipt.reason);
            [receipt.id.to_string(), status, reason, print::time(receipt.ended_at), print::pairs(&receipt.metadata)]
        };
        let header = ["ID", "STATUS", "REASON", "ENDED", "METADATA"];
        out.show(&call.fetch::<Vec<Receipt>>().await?, |all| print::table(header, all.iter().map(row)))
    }
}

fn outcome(resource: &ResourceOutcome) -> String {
    [Some(wire_name(&resource.outcome)), resource.error.clone()].into_iter().flatten().collect::<Vec<_>>().join(": ")
}

pub fn describe_receipt(receipt: &Receipt) -> String {
    let Receipt { id, status, reason, usage, .. } = receipt;
    let used = format!(
        "{} ms of CPU, {} MiB-seconds of memory, {} sent, {} received",
        usage.cpu_ms, usage.memory_mib_seconds, usage.egress_bytes, usage.ingress_bytes
    );
    let facts = [
        ("Receipt", id.to_string()),
        ("Status", format!("{} ({})", wire_name(status), wire_name(reason))),
        ("Confirmed", receipt.confirmed_at.map_or("not yet".into(), |at| at.to_string())),
        ("Usage", used),
        ("Cost", usage.cost_micros.to_string()),
    ];
    let kept = receipt.kept.iter().map(|kept| {
        let until = kept.expires_at.map_or(String::new(), |at| format!(", until {}", print::time(at)));
        ("Kept", format!("{} {}{until}", kept.kind, kept.name))
    });
    let facts = facts.into_iter().chain(kept).chain(receipt.notes.iter().map(|note| ("Note", note.clone())));
    let resources =
        receipt.resources.iter().map(|resource| [resource.kind.clone(), resource.name.clone(), outcome(resource)]);
    let facts = print::table(["", ""], facts.map(|(name, value)| [name.into(), value]));
    format!("{facts}\n\n{}", print::table(["KIND", "NAME", "OUTCOME"], resources))
}

fn describe_audit(audit: &Audit) -> String {
    let groups = [
        ("orphan", &audit.orphans),
        ("missing", &audit.missing),
        ("draining", &audit.draining),
        ("unobserved", &audit.unobserved),
    ];
    let findings = groups.into_iter().flat_map(|(problem, findings)| {
        findings.iter().cloned().map(move |Finding { kind, name, holder, error }| {
            [problem.into(), kind, name, holder.unwrap_or_default(), error.unwrap_or_default()]
        })
    });
    let verdict = match audit.clean {
        true => "Clean: the host holds exactly what the ledger says.".into(),
        false => format!("Not clean.\n\n{}", print::table(["PROBLEM", "KIND", "NAME", "HOLDER", "CAUSE"], findings)),
    };
    let spares = match audit.pooled.len() {
        0 => String::new(),
        count => format!("\nSpare machines in the pools: {count}."),
    };
    format!("{verdict}{spares}\n\n{}", crate::kept::describe(&audit.durable))
}

fn describe_repair(Repair { audit, removed, ended, firewall_restored }: &Repair) -> String {
    let removed = removed.iter().map(|orphan| format!("Orphan {} {}: {}", orphan.kind, orphan.name, outcome(orphan)));
    let ended = ended.iter().map(|id| format!("Ended sandbox {id}, which had lost a resource"));
    let done = removed.chain(ended).chain(firewall_restored.then(|| "Loaded the firewall again".into()));
    done.map(|line| print::plain(&line) + "\n").collect::<String>() + &describe_audit(audit)
}

pub async fn audit(client: &Client, out: Printer, repair: bool) -> Result<u8> {
    let audit = if repair {
        let repair: Repair = print::patiently("Repairing the host", client.post(&["audit", "repair"]).fetch()).await?;
        out.show(&repair, describe_repair).map(|()| repair.audit)?
    } else {
        let audit: Audit = print::patiently("Auditing the host", client.get(&["audit"]).fetch()).await?;
        out.show(&audit, describe_audit).map(|()| audit)?
    };
    Ok(u8::from(!audit.clean))
}

pub async fn drain(client: &Client, out: Printer, draining: Option<bool>) -> Result<()> {
    let call = draining
        .map_or(client.get(&["drain"]), |draining| client.call(Method::PUT, &["drain"]).json(&SetDrain { draining }));
    let state = |Drain { draining, sandboxes, .. }: &Drain| {
        format!("Drain mode is {}; sandboxes: {sandboxes}", if *draining { "on" } else { "off" })
    };
    out.show(&call.fetch().await?, state)
}

/// Goes as far as it can: the connection, then the key, then the supervisor's own checks.
async fn examine(client: Result<Client>) -> Vec<Check> {
    let failed = |name, error| Check::new(name, Verdict::Failed, error);
    let client = match client {
        Ok(client) => client,
        Err(error) => return vec![failed("supervisor", error)],
    };
    let supervisor = match client.outside_api(Method::GET, &["readyz"]).fetch::<Ready>().await {
        Ok(ready) => Check::new(
            "supervisor",
            Verdict::Ok,
            format!("version {} on {} at {}", ready.version, wire_name(&ready.accelerator), client.url),
        ),
        Err(error) if code_of(&error) == Some(Code::HostDraining) => Check::new("supervisor", Verdict::Warning, error),
        Err(error) => return vec![failed("supervisor", error)],
    };
    let host = client.get(&["doctor"]).fetch().await.unwrap_or_else(|error| match code_of(&error) {
        Some(Code::Forbidden) => {
            vec![Check::new("key", Verdict::Ok, "valid; only the operator's keys can check the host")]
        }
        _ => vec![failed("key", error)],
    });
    [vec![supervisor], host].concat()
}

pub async fn doctor(client: Result<Client>, out: Printer) -> Result<u8> {
    let checks = print::patiently("Checking", examine(client)).await;
    let row = |check: &Check| [wire_name(&check.verdict), check.name.clone(), check.detail.clone()];
    out.show(&checks, |all| print::table(["", "", ""], all.iter().map(row)))?;
    Ok(u8::from(checks.iter().any(|check| check.verdict == Verdict::Failed)))
}
