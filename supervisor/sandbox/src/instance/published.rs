//! The state of a sandbox that the rest of the supervisor may read, and its one writer.
//!
//! The sender is private to [`Publisher`], which cannot be cloned and belongs to the sandbox's state driver.

use std::sync::Arc;

use jiff::Timestamp;
use mayfly_types::{Error, Reason, Stall, Status};
use tokio::sync::watch;

use crate::machine::Machine;
use crate::model::admission::Ticket;
use crate::model::record::{Ending, Record};
use crate::model::state_machine::StateMachine;

/// What is known of a sandbox at one instant.
pub(super) struct Published {
    pub record: Record,
    pub status: Status,
    pub reason: Option<Reason>,
    pub idle_since: Option<Timestamp>,
    pub is_settled: bool,
    pub stall: Option<Stall>,
    pub machine: Option<Arc<Machine>>,
    /// The sandbox's ending, which is known here before it is in the ledger.
    pub ending: Option<Ending>,
    /// Why the last attempt at disposal could not be recorded.
    pub ledger_fault: Option<Error>,
    /// The sandbox's share of the host, which it holds until nothing of it runs there.
    ticket: Option<Ticket>,
}

/// A sandbox's machine, and the record that goes with that machine.
pub struct Running {
    pub record: Record,
    pub machine: Arc<Machine>,
}

/// A change to the published state. Readers see all of it or none.
pub enum Update {
    /// The ledger has this record now.
    Record(Record),
    /// The host has stalled the guest, or has let it go on.
    Stall(Option<Stall>),
    /// A create has made the sandbox's machine.
    Machine(Arc<Machine>),
    /// The sandbox is on record as hibernated, and has no machine.
    Hibernated(Record),
    /// The sandbox is on record as running again, in a new machine.
    Woke(Running),
    /// The sandbox has a new share of the host, or has given its share up.
    Ticket(Option<Ticket>),
    /// The sandbox has ended, and the last figures of its machine have been read.
    Stopped(Ending),
    LedgerFault(Option<Error>),
}

/// Writes one sandbox's published state.
///
/// Subscribers wait only for the sandbox to end, so they are woken by that alone. They can read any change at once.
pub(super) struct Publisher {
    sender: watch::Sender<Published>,
}

impl Publisher {
    pub fn new(record: Record, state: &StateMachine, machine: Option<Arc<Machine>>, ticket: Option<Ticket>) -> Self {
        let published = Published {
            record,
            status: state.status(),
            reason: state.reason(),
            idle_since: state.idle_since(),
            is_settled: state.is_settled(),
            stall: None,
            machine,
            ending: None,
            ledger_fault: None,
            ticket,
        };
        Self { sender: watch::Sender::new(published) }
    }

    pub fn subscribe(&self) -> watch::Receiver<Published> {
        self.sender.subscribe()
    }

    /// Publishes what the state machine says.
    pub fn set_state(&self, state: &StateMachine) {
        self.sender.send_if_modified(|published| {
            let has_new_reason = published.reason != state.reason();
            published.status = state.status();
            published.reason = state.reason();
            published.idle_since = state.idle_since();
            published.is_settled = state.is_settled();
            has_new_reason
        });
    }

    pub fn apply(&self, update: Update) {
        self.sender.send_if_modified(|published| {
            published.apply(update);
            false
        });
    }
}

impl Published {
    fn apply(&mut self, update: Update) {
        match update {
            Update::Record(record) => self.record = record,
            Update::Stall(stall) => self.stall = stall,
            Update::Machine(machine) => self.machine = Some(machine),
            Update::Hibernated(record) => {
                self.record = record;
                self.machine = None;
            }
            Update::Woke(Running { record, machine }) => {
                self.record = record;
                self.machine = Some(machine);
            }
            Update::Ticket(ticket) => self.ticket = ticket,
            Update::Stopped(ending) => {
                self.machine = None;
                self.ending = Some(ending);
            }
            Update::LedgerFault(fault) => self.ledger_fault = fault,
        }
    }
}
