//! Drain mode: no new sandboxes, while those that run are left to end. It survives a restart.

use std::sync::atomic::Ordering;

use mayfly_ledger::{Connection, set_setting};
use mayfly_tenancy::Caller;
use mayfly_tenancy::events::Act;
use mayfly_types::{Code, Drain, Result, Status};
use serde_json::json;

use crate::service::front::Sandboxes;

pub const SETTING: &str = "draining";

impl Sandboxes {
    pub fn drain_state(&self) -> Drain {
        let awake: Vec<_> =
            self.entries().iter().map(|entry| entry.view()).filter(|view| view.status != Status::Hibernated).collect();
        let persistent = awake.iter().filter(|view| view.persistent && view.status != Status::Draining).count() as u64;
        Drain { draining: self.draining.load(Ordering::Relaxed), sandboxes: awake.len() as u64, persistent }
    }

    pub async fn set_draining(&self, caller: &Caller, draining: bool) -> Result<Drain> {
        let act = Act::by(caller, self.host.now());
        let set = move |db: &Connection| {
            set_setting(db, SETTING, &draining.to_string())?;
            act.record(db, "host.drain_changed", "host", json!({"draining": draining}))
        };
        self.host.ledger.write_even_if_full("drain", set).await?;
        self.draining.store(draining, Ordering::Relaxed);
        if draining {
            self.give_up_spares(None).await;
        }
        Ok(self.drain_state())
    }

    pub fn require_open(&self) -> Result<()> {
        if self.draining.load(Ordering::Relaxed) {
            return Err(Code::HostDraining.with("the host is draining for maintenance, and takes no new sandboxes"));
        }
        Ok(())
    }
}
