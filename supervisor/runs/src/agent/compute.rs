//! Pays for a run's sandbox out of its budget, always a little ahead of its use.

use std::convert::Infallible;
use std::time::Duration;

use mayfly_types::RunFailure;

use crate::agent::workspace::Workspace;
use crate::db::runs::RunRecord;
use crate::rules::failure::Failure;
use crate::shared::journal::{Change, Journal};

const PAYMENT_INTERVAL: Duration = Duration::from_secs(2);
/// How far ahead the sandbox is paid for.
const PAID_AHEAD: Duration = Duration::from_secs(5);
/// A call to the model leaves this many times the first payment in the budget, which is about two minutes' worth.
const RESERVED_PAYMENTS: u64 = 24;

/// Makes the first payment, and gives how much of the budget each call to the model must leave for the sandbox.
pub async fn start_paying(journal: &Journal, workspace: &Workspace) -> Result<u64, Failure> {
    let cost = pay_ahead(journal, workspace).await?;
    Ok(cost.saturating_mul(RESERVED_PAYMENTS))
}

/// Returns only when the budget no longer covers the sandbox, or a payment fails.
pub async fn keep_paying(journal: &Journal, workspace: &Workspace) -> Result<Infallible, Failure> {
    loop {
        tokio::time::sleep(PAYMENT_INTERVAL).await;
        pay_ahead(journal, workspace).await?;
    }
}

/// Gives all that has been charged for the sandbox so far.
async fn pay_ahead(journal: &Journal, workspace: &Workspace) -> Result<u64, Failure> {
    let cost = workspace.sandbox.cost_within(PAID_AHEAD).await?.0;
    if cost == 0 {
        return Ok(0);
    }
    let charge = move |record: &mut RunRecord| Change::silent(record.budget.set_compute(cost));
    let is_covered = journal.commit("run_compute", charge).await?;
    if !is_covered {
        let why = "too little is left of the budget to keep the sandbox running";
        return Err(Failure::new(RunFailure::BudgetExceeded, why));
    }
    Ok(cost)
}
