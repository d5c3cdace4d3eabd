//! Changes to a sandbox's timers, its network policy, and who may open its previews.

use std::time::Duration;

use mayfly_catalog::Catalog;
use mayfly_tenancy::Caller;
use mayfly_tenancy::events::Act;
use mayfly_types::{
    ChangeLifecycle, EgressRules, Error, KeyId, Lifecycle, NetworkPolicy, OnIdle, Result, Sandbox, SandboxId,
    Visibility,
};
use mayfly_util::lock;
use serde_json::json;

use crate::instance::handle::{Asked, Change, Entry};
use crate::model::state_machine::{Event, Life};
use crate::db::sandboxes as records;
use crate::service::front::Sandboxes;

impl Sandboxes {
    pub async fn lifecycle(&self, caller: &Caller, id: &SandboxId) -> Result<Lifecycle> {
        let entry = self.find(caller, id).await?;
        let Sandbox { ttl_seconds, persistent, expires_at, owner, keep_hibernated_seconds, .. } = entry.view();
        let idle = lock(&entry.published).idle_since.map_or(0, |since| self.host.now().duration_since(since).as_secs());
        let on_idle = if persistent { OnIdle::Hibernate } else { OnIdle::Destroy };
        let idle_seconds = idle.try_into().unwrap_or(0);
        Ok(Lifecycle { ttl_seconds, persistent, on_idle, idle_seconds, expires_at, owner, keep_hibernated_seconds })
    }

    pub async fn change_lifecycle(
        &self,
        caller: &Caller,
        id: &SandboxId,
        change: ChangeLifecycle,
    ) -> Result<Lifecycle> {
        let entry = self.find(caller, id).await?;
        change.validate()?;
        if change.on_idle()? == Some(OnIdle::Hibernate) {
            self.host.catalog.require_durable("hibernated sandboxes")?;
        }
        entry.ask_unless_ended(|reply| Asked::Change(Change::Lifecycle(change), caller.key.id.clone(), reply)).await?;
        self.lifecycle(caller, id).await
    }

    /// Holds for open connections too.
    pub async fn set_network(&self, caller: &Caller, id: &SandboxId, policy: NetworkPolicy) -> Result<()> {
        policy.rules()?;
        let entry = self.find(caller, id).await?;
        entry.ask_unless_ended(|reply| Asked::Change(Change::Network(policy), caller.key.id.clone(), reply)).await
    }

    pub async fn set_previews(&self, caller: &Caller, id: &SandboxId, choice: Visibility) -> Result<()> {
        let entry = self.find(caller, id).await?;
        entry.ask_unless_ended(|reply| Asked::Change(Change::Previews(choice), caller.key.id.clone(), reply)).await
    }

    /// For the sandbox's owner, between tasks. Gives its life as the change leaves it.
    pub(crate) async fn change(&self, entry: &Entry, mut life: Life, change: Change, actor: KeyId) -> Result<Life> {
        let mut record = entry.record();
        let machine = entry.machine();
        let now = self.host.now();
        let old_rules = record.sandbox.network.rules()?;
        let sandbox = &mut record.sandbox;
        match change {
            Change::Lifecycle(change) => {
                if let Some(seconds) = change.ttl_seconds {
                    sandbox.ttl_seconds = seconds;
                    life.apply(Event::SetTtl(Duration::from_secs(seconds)), now);
                }
                sandbox.persistent = change.on_idle()?.map_or(sandbox.persistent, |choice| choice == OnIdle::Hibernate);
                life.apply(Event::SetPersistent(sandbox.persistent), now);
                sandbox.keep_hibernated_seconds =
                    change.keep_hibernated_seconds.unwrap_or(sandbox.keep_hibernated_seconds);
                sandbox.owner = change.owner.unwrap_or(sandbox.owner.clone());
            }
            Change::Network(policy) => sandbox.network = policy,
            Change::Previews(choice) => sandbox.previews = choice,
        }
        let new_rules = record.sandbox.network.rules()?;
        let enforce = async |rules| match machine.as_ref().filter(|_| new_rules != old_rules) {
            Some(machine) => machine.slot.set_policy(rules).await.map_err(Error::internal),
            None => Ok(()),
        };

        let saved = record.clone();
        let idle_since = life.idle_since();
        let act = Act { org: entry.org.clone(), actor: Some(actor), at: now };
        let save = move |db: &_| {
            let Sandbox { id, ttl_seconds, persistent, network, previews, .. } = &saved.sandbox;
            records::update(db, &saved)?;
            records::set_idle_since(db, id, idle_since)?;
            Catalog::follow(db, &saved.sandbox)?;
            let detail =
                json!({"ttl_seconds": ttl_seconds, "persistent": persistent, "network": network, "previews": previews});
            act.record(db, "sandbox.changed", id.as_str(), detail)
        };
        let changed = async {
            enforce(new_rules.clone()).await?;
            // A full disk must not keep a guest on the network, but nothing else here may use up the reserve.
            let ledger = &self.host.ledger;
            let cuts_off = new_rules != old_rules && new_rules == EgressRules::default();
            Ok(if cuts_off {
                ledger.write_even_if_full("change", save).await
            } else {
                ledger.write("change", save).await
            }?)
        };
        if let Err(error) = changed.await {
            return enforce(old_rules.clone()).await.and(Err(error));
        }
        lock(&entry.published).record = record;
        Ok(life)
    }
}
