//! Finds a template by its name: among an organization's own, and then among those that are built in.

use std::sync::Arc;

use mayfly_catalog::{Blueprint, Item, Settings};
use mayfly_chunks::{Digest, Hold, Image};
use mayfly_types::{Code, Error, OrgId, Result, Shape};
use mayfly_util::run_blocking;

use crate::images::built_in::{self, Template};
use crate::images::library::Images;
use crate::images::saved::{Saved, claim_room};
use crate::machine::services::Service;

/// The template that a name stands for.
pub enum Chosen {
    BuiltIn(Arc<Template>),
    /// A version of an organization's template, and a hold on its files.
    Own {
        item: Box<Item>,
        hold: Arc<Hold>,
    },
}

/// A root filesystem that a guest can boot.
#[derive(Debug, Clone)]
pub struct Root {
    pub digest: Digest,
    pub image: Image,
}

/// A template that a build starts from.
pub struct Parent {
    /// The digest of the template's version.
    pub digest: Digest,
    pub root: Digest,
    pub settings: Settings,
    pub hold: Arc<Hold>,
}

pub fn unknown_template(name: &str) -> Error {
    Code::UnknownTemplate.with(format!("there is no template {name:?}; those built in are {:?}", built_in::NAMES))
}

impl Images {
    /// Finds the template that an organization means by a name.
    pub async fn choose(&self, org: &OrgId, name: &str) -> Result<Chosen> {
        if !built_in::RESERVED.contains(&name) {
            let hold = self.host.catalog.store.hold(org);
            if let Some(item) = self.host.catalog.open_template(&hold, org, name).await? {
                return Ok(Chosen::Own { item: Box::new(item), hold: Arc::new(hold) });
            }
        }
        self.choose_built_in(name).await
    }

    /// Finds a built-in template, even if an organization has one of the same name.
    pub async fn choose_built_in(&self, name: &str) -> Result<Chosen> {
        match self.built_in.find(name).await? {
            Some(template) => Ok(Chosen::BuiltIn(template)),
            None => Err(unknown_template(name)),
        }
    }

    /// Finds a bake of an organization's template that has this shape, and that this host can resume.
    pub fn find_bake(&self, blueprint: &Blueprint, hold: &Arc<Hold>, shape: Shape) -> Option<Saved> {
        let basis = self.bakes.basis();
        let (_, contents) = blueprint.bakes.iter().find(|(of, baked)| *of == basis && baked.shape == shape)?;
        Some(Saved::new(contents.clone(), hold.clone()))
    }

    /// Finds a template for a build to start from.
    pub async fn parent(&self, org: &OrgId, name: &str) -> Result<Parent> {
        match self.choose(org, name).await? {
            Chosen::BuiltIn(template) => {
                let root = template.digests.root;
                let hold = Arc::new(self.host.catalog.store.hold(org));
                let mut settings = Settings::default();
                if let Some(service) = Service::of_built_in(template.name) {
                    settings.env.insert(service.variable.into(), "1".into());
                }
                Ok(Parent { digest: root, root, settings, hold })
            }
            Chosen::Own { item, hold } => {
                let blueprint = item.built()?;
                if blueprint.disk.is_some() {
                    return Err(Error::invalid(format!("{name:?} is a prebuild, and nothing can be built on one")));
                }
                let settings = blueprint.settings.clone();
                Ok(Parent { digest: blueprint.digest(), root: blueprint.root, settings, hold })
            }
        }
    }

    /// Gives a root that is held or built in. If the cache does not have it, it is unpacked and verified.
    pub async fn root(&self, hold: &Arc<Hold>, digest: Digest) -> Result<Root> {
        let built_in = self.built_in.clone();
        let hold = hold.clone();
        let disk = self.host.catalog.disk.clone();
        let unpack = move || {
            let _claim = claim_room(&disk, built_in.room_to_unpack(&hold, &[digest])?)?;
            Ok::<_, Error>(built_in.image(&hold, digest)?)
        };
        let image = run_blocking(unpack).await?;
        Ok(Root { digest, image })
    }
}
