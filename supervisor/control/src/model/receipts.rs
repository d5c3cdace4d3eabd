//! The receipts that a control plane writes itself, because the host cannot. None says that anything was released.

use jiff::Timestamp;
use mayfly_types::{Outcome, Reason, Receipt, Status};

fn mark_unconfirmed(receipt: &mut Receipt, outcome: Outcome, absence: &str) {
    for resource in receipt.resources.iter_mut().filter(|resource| resource.outcome == Outcome::Failed) {
        resource.outcome = outcome;
        resource.error = Some(absence.into());
        resource.under_way = false;
    }
}

/// Ends a living sandbox whose host is unreachable. `absence` says since when.
pub fn destroy_in_absence(receipt: &mut Receipt, absence: &str, now: Timestamp) {
    receipt.status = Status::Draining;
    receipt.reason = Reason::Requested;
    receipt.ended_at = now;
    mark_unconfirmed(receipt, Outcome::Failed, absence);
    receipt.notes.push(format!("{absence}, so the sandbox may still run; the host destroys it when it is back"));
}

/// Gives up on a sandbox of a host that has been declared lost.
pub fn abandon(receipt: &mut Receipt, has_ended: bool, absence: &str, now: Timestamp) {
    if !has_ended {
        receipt.reason = Reason::ResourceLost;
        receipt.ended_at = now;
    }
    receipt.status = Status::Destroyed;
    receipt.confirmed_at = Some(now);
    mark_unconfirmed(receipt, Outcome::Abandoned, absence);
    receipt
        .notes
        .push(format!("{absence}: nobody has seen the abandoned resources gone, and later usage is not counted"));
}
