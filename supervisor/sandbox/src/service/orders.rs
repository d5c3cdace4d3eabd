//! Turns a request to create a sandbox into an admitted order, from a template or from a snapshot.

use std::sync::Arc;
use std::time::Instant;

use mayfly_catalog::Class;
use mayfly_tenancy::Caller;
use mayfly_types::{CreateSandbox, Result};

use crate::host::context::Host;
use crate::images::library::Images;

use crate::images::templates::Chosen;
use crate::model::draft::{Draft, InheritedSettings, check_snapshot_shape};
use crate::service::internal::baker::TemplateBaker;
use crate::service::lifecycle::admission::Admitter;
use crate::service::lifecycle::order::{self, Order, Start};

/// Validates, drafts and admits the sandboxes that callers ask for.
pub struct Orders {
    pub host: Arc<Host>,
    pub images: Arc<Images>,
    pub admitter: Admitter,
    pub baker: Arc<TemplateBaker>,
}

impl Orders {
    /// Orders a sandbox from the snapshot that the request names, or else from its template.
    pub async fn for_request(&self, caller: &Caller, request: CreateSandbox) -> Result<Order> {
        match request.from_snapshot.clone() {
            Some(named) => {
                let id = self.host.catalog.snapshot_id(caller, &named).await?;
                self.for_snapshot(caller, CreateSandbox { from_snapshot: Some(id.clone()), ..request }, &id).await
            }
            None => self.for_template(caller, request, false).await,
        }
    }

    /// Orders a sandbox from a template. With `in_memory`, nothing of its guest is written to the host's disk.
    pub async fn for_template(&self, caller: &Caller, request: CreateSandbox, in_memory: bool) -> Result<Order> {
        let began = Instant::now();
        request.validate()?;

        let chosen = self.images.choose(&caller.org.id, request.template()).await?;
        self.for_chosen(caller, request, chosen, in_memory, began).await
    }

    /// Orders a sandbox from a built-in template, even if the organization has one of the same name.
    pub async fn for_built_in(&self, caller: &Caller, request: CreateSandbox) -> Result<Order> {
        let began = Instant::now();
        request.validate()?;

        let chosen = self.images.choose_built_in(request.template()).await?;
        self.for_chosen(caller, request, chosen, false, began).await
    }

    async fn for_chosen(
        &self,
        caller: &Caller,
        request: CreateSandbox,
        chosen: Chosen,
        in_memory: bool,
        began: Instant,
    ) -> Result<Order> {
        let inherited = match &chosen {
            Chosen::BuiltIn(template) => InheritedSettings::of_built_in(template.name),
            Chosen::Own { item, .. } => {
                item.require_open_to(caller)?;
                InheritedSettings::of_template(item.built()?, &request)?
            }
        };
        let mut draft = self.draft(caller, request, inherited).await?;
        draft.sandbox.in_memory = in_memory;

        // A bake is admitted as a sandbox of the same size, so it comes first, and the two are not counted at once.
        let start = match chosen {
            Chosen::BuiltIn(template) => Start::Bake(template),
            Chosen::Own { item, hold } => {
                Start::Saved(self.baker.find_or_bake(caller, &item, hold, draft.sandbox.shape).await?)
            }
        };
        let ticket = self.admitter.admit_new(caller, &draft.sandbox).await?;
        Ok(Order::new(caller, draft, start, ticket, began))
    }

    /// Drafts a sandbox, with the size of each copy of a volume that it asks for, since admission counts those.
    async fn draft(&self, caller: &Caller, request: CreateSandbox, inherited: InheritedSettings) -> Result<Draft> {
        let inherited_copies = inherited.copies.len();
        let mut draft = order::draft(&self.host, caller, request, inherited)?;
        for mount in draft.sandbox.volumes.iter_mut().skip(inherited_copies).filter(|mount| mount.copy) {
            mount.size_mb = self.host.catalog.size_for_copy(caller, &mount.name).await?;
        }
        Ok(draft)
    }

    async fn for_snapshot(&self, caller: &Caller, request: CreateSandbox, id: &str) -> Result<Order> {
        let began = Instant::now();
        request.validate()?;
        let catalog = &self.host.catalog;
        let cold = request.cold == Some(true);

        let item = catalog.find_for(caller, Class::Snapshot, id).await?;
        let contents = item.saved()?;
        let environment = catalog.environment(&item).await?;
        check_snapshot_shape(request.shape(contents.shape), contents.shape, cold)?;
        if !cold {
            self.images.require_resumable(contents, &format!("snapshot {id}"), "give `cold`")?;
        }

        let inherited = InheritedSettings::of_snapshot(contents, environment);
        let draft = self.draft(caller, request, inherited).await?;
        let ticket = self.admitter.admit_new(caller, &draft.sandbox).await?;

        // This may fetch the snapshot from the bucket, so it comes after everything that can refuse the request.
        let saved = self.images.open_saved(&caller.org.id, Class::Snapshot, id, cold).await?.saved;
        Ok(Order::new(caller, draft, Start::Saved(saved), ticket, began))
    }
}
