//! Opens and closes internal sandboxes.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::join_all;
use mayfly_catalog::Environment;
use mayfly_chunks::Image;
use mayfly_tenancy::Caller;
use mayfly_types::{
    AttachVolume, ByteCount, CreateSandbox, NetworkPolicy, Reason, Result, RunAs, Sandbox, Shape, Visibility, limits,
};

use crate::host::context::Host;
use crate::images::library::Images;
use crate::images::templates::Root;
use crate::instance::registry::Registry;
use crate::machine::recipe::{Files, ScratchDrive};
use crate::model::boot_files::BootFiles;
use crate::model::draft::InheritedSettings;
use crate::model::filter::no_such_sandbox;
use crate::model::index::Label;

use crate::service::internal::sandbox::InternalSandbox;
use crate::service::lifecycle::admission::Admitter;
use crate::service::lifecycle::create::Creator;
use crate::service::lifecycle::order::{self, Order, Start};

/// What the internal sandbox of a build or a bake is made from.
#[derive(Clone)]
pub struct InternalSandboxSpec {
    /// The id of the build or bake.
    pub purpose: String,
    /// The name of the template that is being built or baked.
    pub template: String,
    pub root: Root,
    /// Without one, the disk is empty.
    pub disk: Option<Image>,
    pub shape: Shape,
    pub network: NetworkPolicy,
    pub env: BTreeMap<String, String>,
    pub run_as: RunAs,
    pub volume: Option<AttachVolume>,
    /// Files for the guest's scratch drives, each with whether it is read-only.
    pub drives: Vec<(Arc<File>, bool)>,
}

/// Opens internal sandboxes. Whoever opens one calls [`Self::close`] afterwards, whatever has happened.
pub struct InternalSandboxFactory {
    pub host: Arc<Host>,
    pub images: Arc<Images>,
    pub registry: Arc<Registry>,
    pub admitter: Admitter,
    pub creator: Arc<Creator>,
}

impl InternalSandboxFactory {
    /// Boots a sandbox cold, and gives its guest the site's settings.
    pub async fn boot(&self, caller: &Caller, spec: InternalSandboxSpec) -> Result<InternalSandbox> {
        let scratch_drives = spec.drives.len();
        let order = self.order(caller, spec).await?;
        let sandbox = self.create(order, scratch_drives).await?;

        sandbox.set_up_for_site().await?;
        Ok(sandbox)
    }

    /// Carries out an order for an ordinary sandbox, but as the internal sandbox of a run or a database.
    pub async fn restore(&self, purpose: &str, mut order: Order) -> Result<InternalSandbox> {
        order.sandbox.purpose = Some(purpose.into());
        order.sandbox.previews = Visibility::Private;
        self.create(order, 0).await
    }

    /// Ends the sandboxes that have a purpose. One that is left draining is listed and retried as any other.
    pub async fn close(&self, purpose: &str, reason: Reason) -> Vec<Sandbox> {
        let open = self.registry.labelled(&Label::Purpose(purpose.into()));
        join_all(open.iter().map(|handle| handle.end(reason, None))).await;
        open.iter().map(|handle| handle.view()).collect()
    }

    async fn order(&self, caller: &Caller, spec: InternalSandboxSpec) -> Result<Order> {
        let InternalSandboxSpec { purpose, template, root, disk, shape, network, env, run_as, volume, drives } = spec;
        let request = CreateSandbox {
            metadata: [("mayfly.purpose".into(), purpose.clone())].into(),
            volumes: volume.into_iter().collect(),
            previews: Some(Visibility::Private),
            ..CreateSandbox::default()
        };
        limits::at_most("the build", request.volumes.len() + drives.len(), limits::VOLUMES_PER_SANDBOX, "drives")?;

        let environment = Environment { variables: env, ..Environment::default() };
        let inherited =
            InheritedSettings { template, shape, network, environment, run_as, ..InheritedSettings::default() };
        let mut draft = order::draft(&self.host, caller, request, inherited)?;
        draft.sandbox.purpose = Some(purpose);

        let mut scratch = ByteCount(0);
        for (file, _) in drives.iter().filter(|(_, read_only)| !read_only) {
            scratch.0 += file.metadata()?.len();
        }

        // The guest has its own root, and the kernel and initramfs of the default template.
        let base = &self.images.built_in.base;
        let drives = drives.into_iter().map(|(file, read_only)| ScratchDrive { file, read_only }).collect();
        let mut files = Files { disk, drives, ..base.files() };
        files.boot.root = root.image;
        let start = Start::Boot { files: files.into(), digests: BootFiles { root: root.digest, ..base.digests } };

        let ticket = self.admitter.admit_with_scratch(caller, &draft.sandbox, scratch.whole_mib()).await?;
        Ok(Order::new(caller, draft, start, ticket, Instant::now()))
    }

    async fn create(&self, order: Order, scratch_drives: usize) -> Result<InternalSandbox> {
        let id = self.creator.create(order).await?.id;
        let handle = self.registry.get(&id).ok_or_else(|| no_such_sandbox(&id))?;
        InternalSandbox::enter(self.host.clone(), handle, scratch_drives).await
    }
}
