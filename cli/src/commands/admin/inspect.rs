//! The audit, drain mode and the doctor.

use anyhow::Result;
use mayfly_types::{Audit, Check, Code, Drain, Finding, Ready, Repair, SetDrain, Verdict, wire_name};
use reqwest::Method;

use crate::client::Client;
use crate::commands::sandbox::receipts::outcome;
use crate::commands::storage::kept;
use crate::ui::print::{self, Printer};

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
    format!("{verdict}{spares}\n\n{}", kept::describe(&audit.durable))
}

fn describe_repair(Repair { audit, removed, ended, firewall_restored }: &Repair) -> String {
    let removed = removed.iter().map(|orphan| format!("Orphan {} {}: {}", orphan.kind, orphan.name, outcome(orphan)));
    let ended = ended.iter().map(|id| format!("Ended sandbox {id}, which had lost a resource"));
    let done = removed.chain(ended).chain(firewall_restored.then(|| "Loaded the firewall again".into()));
    done.map(|line| print::plain(&line) + "\n").collect::<String>() + &describe_audit(audit)
}

pub async fn audit(client: &Client, out: Printer, repair: bool) -> Result<u8> {
    let audit = if repair {
        let repair: Repair =
            print::with_spinner("Repairing the host", client.post(&["audit", "repair"]).fetch()).await?;
        out.show(&repair, describe_repair).map(|()| repair.audit)?
    } else {
        let audit: Audit = print::with_spinner("Auditing the host", client.get(&["audit"]).fetch()).await?;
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
    let client = match client {
        Ok(client) => client,
        Err(error) => return vec![Check::new("supervisor", Verdict::Failed, error)],
    };
    let supervisor = match client.outside_api(Method::GET, &["readyz"]).fetch::<Ready>().await {
        Ok(ready) => Check::new(
            "supervisor",
            Verdict::Ok,
            format!("version {} on {} at {}", ready.version, wire_name(&ready.accelerator), client.url),
        ),
        Err(error) if error.code() == Some(Code::HostDraining) => Check::new("supervisor", Verdict::Warning, error),
        Err(error) => return vec![Check::new("supervisor", Verdict::Failed, error)],
    };
    let host = client.get(&["doctor"]).fetch().await.unwrap_or_else(|error| match error.code() {
        Some(Code::Forbidden) => {
            vec![Check::new("key", Verdict::Ok, "valid; only the operator's keys can check the host")]
        }
        _ => vec![Check::new("key", Verdict::Failed, error)],
    });
    [vec![supervisor], host].concat()
}

pub async fn doctor(client: Result<Client>, out: Printer) -> Result<u8> {
    let checks = print::with_spinner("Checking", examine(client)).await;
    let row = |check: &Check| [wire_name(&check.verdict), check.name.clone(), check.detail.clone()];
    out.show(&checks, |all| print::table(["", "", ""], all.iter().map(row)))?;
    Ok(u8::from(checks.iter().any(|check| check.verdict == Verdict::Failed)))
}
