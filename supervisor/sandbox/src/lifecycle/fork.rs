//! Forks: sandboxes made from another as it is at one instant. They are made together or not at all.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use mayfly_catalog::explain;
use mayfly_ledger::{Connection, change, rows};
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{
    Code, Error, Fork, ForkTree, Mount, Promote, Promotion, Reason, Result, Sandbox, SandboxId, Status, limits, new_id,
};
use mayfly_util::detached;

use crate::lifecycle::create::{Heritage, Order, Start};
use crate::model::state_machine::Wish;
use crate::model::index::Label;
use crate::service::front::Sandboxes;
use crate::images::sources::Saved;

const AT_ONCE: usize = 8;

/// The trees that a crash kept from being answered. Those with no sandbox left are forgotten.
pub fn unanswered(db: &Connection) -> mayfly_ledger::Result<HashSet<String>> {
    let forget = "DELETE FROM unanswered_trees WHERE NOT EXISTS (SELECT 1 FROM sandboxes
                  WHERE confirmed_at IS NULL AND record ->> '$.sandbox.tree_id' = unanswered_trees.id)";
    change(db, forget, [])?;
    Ok(rows(db, "SELECT id FROM unanswered_trees", [], |row| row.get(0))?.into_iter().collect())
}

impl Sandboxes {
    /// Admits the forks, and only then stops their source.
    async fn order_forks(
        self: &Arc<Self>,
        caller: &Caller,
        id: &SandboxId,
        request: Fork,
    ) -> Result<(String, Vec<Order>)> {
        let began = Instant::now();
        let entry = self.find(caller, id).await?;
        let count = request.count.unwrap_or(1);
        limits::within("count", count, limits::FORKS)?;
        let record = entry.record();
        let tree = new_id("tree");
        let source = &record.sandbox;
        let request = request.of(&record.sandbox);
        request.validate()?;
        self.host.catalog.require_disk()?;
        let environment = record.environment(&self.host).await.map_err(|_| entry.refusal())?;
        let mut drafts = Vec::new();
        for _ in 0..count {
            let heritage = Heritage {
                template: source.template.clone(),
                shape: source.shape,
                network: source.network.clone(),
                copies: source.volumes.iter().map(|mount| Mount { copy: true, ..mount.clone() }).collect(),
                environment: environment.clone(),
                run_as: source.run_as.clone(),
                previews: source.lease.map(|_| source.previews),
                ..Heritage::default()
            };
            let (sandbox, environment) = self.draft(caller, request.clone(), heritage)?;
            let sandbox =
                Sandbox { forked_from: Some(id.clone()), tree_id: Some(tree.clone()), lease: source.lease, ..sandbox };
            let ticket = self.admit(&caller.org, &sandbox, true).await?;
            let caller = caller.clone();
            drafts.push((caller, sandbox, environment, ticket));
        }

        let service = self.clone();
        let own = entry.clone();
        let capture = move |cancel| async move {
            service.capture(&own, true, &cancel).await.map_err(|error| explain(error.context("cannot fork")))
        };
        let captured = entry.perform(Wish::Capture, capture).await?;
        self.require_resumable(&captured.contents, &format!("sandbox {id}"), "take a snapshot, and give `cold`")?;
        let saved = Saved {
            contents: Arc::new(captured.contents.clone()),
            hold: captured.share(),
            cold: false,
            is_fresh: false,
        };
        let order = |(caller, sandbox, environment, ticket)| Order {
            caller,
            sandbox,
            environment,
            start: Start::Saved(saved.clone()),
            idempotency_key: IdempotencyKey::default(),
            ticket,
            began,
        };
        Ok((tree, drafts.into_iter().map(order).collect()))
    }

    pub async fn fork(
        self: &Arc<Self>,
        caller: &Caller,
        id: &SandboxId,
        request: Fork,
        idempotency_key: IdempotencyKey,
    ) -> Result<Sandbox> {
        if request.count.is_some_and(|count| count != 1) {
            return Err(Error::invalid("`count` must be 1 here: `fork-tree` makes several"));
        }
        let order = self.order_forks(caller, id, request).await?.1.pop().ok_or_else(|| Error::internal("no fork"))?;
        self.carry_out(Order { idempotency_key, ..order }).await
    }

    pub async fn fork_tree(
        self: &Arc<Self>,
        caller: &Caller,
        id: &SandboxId,
        request: Fork,
        idempotency_key: IdempotencyKey,
    ) -> Result<ForkTree> {
        let (tree_id, orders) = self.order_forks(caller, id, request).await?;
        let service = self.clone();
        let has_left = tokio_util::sync::CancellationToken::new();
        let _waiting = idempotency_key.seed().is_none().then(|| has_left.clone().drop_guard());
        detached(async move {
            let ledger = &service.host.ledger;
            let name = tree_id.clone();
            ledger.write("tree", move |db| change(db, "INSERT INTO unanswered_trees VALUES (?)", [name])).await?;
            let creates: Vec<_> = orders.into_iter().map(|order| service.carry_out(order)).collect();
            let results: Vec<_> = stream::iter(creates).buffered(AT_ONCE).collect().await;
            let made: Vec<_> = results.iter().flatten().filter_map(|child| service.entry(child.id.as_str())).collect();
            let answer = async {
                let tree = ForkTree { tree_id, children: results.into_iter().collect::<Result<_>>()? };
                if has_left.is_cancelled() {
                    return Err(Error::internal("the caller has left"));
                }
                let answer = move |db: &Connection| {
                    change(db, "DELETE FROM unanswered_trees WHERE id = ?", [&tree.tree_id])?;
                    idempotency_key.remember(db, tree)
                };
                Ok(ledger.write("tree_answered", answer).await?)
            };
            let answer = answer.await;
            if answer.is_err() {
                join_all(made.iter().map(|entry| entry.end(Reason::CreateInterrupted, None))).await;
            }
            answer
        })
        .await
    }

    /// A fork depends on nothing, so all that is left to do is to destroy the others.
    pub async fn promote(&self, caller: &Caller, id: &SandboxId, request: Promote) -> Result<Promotion> {
        let entry = self.find(caller, id).await?;
        if matches!(entry.status(), Status::Creating | Status::Draining) {
            return Err(entry.refusal());
        }
        let tree_id = entry.view().tree_id.ok_or_else(|| Code::Conflict.with(format!("sandbox {id} is not a fork")))?;
        if request.tree_id.is_some_and(|named| named != tree_id) {
            return Err(Error::invalid(format!("`tree_id` is not that of sandbox {id}, which is {tree_id}")));
        }
        let mut siblings = self.labelled(Label::Tree(tree_id.clone()));
        siblings.retain(|other| request.cleanup_siblings && other.id != *id);
        join_all(siblings.iter().map(|other| other.end(Reason::Requested, Some(caller.key.id.clone())))).await;
        let (deleted, failures): (Vec<_>, Vec<_>) =
            siblings.iter().partition(|other| other.status() == Status::Destroyed);
        let [deleted, failures] = [deleted, failures].map(|all| all.iter().map(|other| other.id.clone()).collect());
        Ok(Promotion { winner: id.clone(), tree_id, deleted, failures })
    }
}
