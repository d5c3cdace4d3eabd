//! Templates by name: an organization's own, then those that are built in.

use std::sync::Arc;
use std::time::Duration;

use mayfly_catalog::{Blueprint, Catalog, Class, Item, Settings, WarmUp, explain};
use mayfly_chunks::{Digest, Hold, Image};
use mayfly_tenancy::Caller;
use mayfly_types::{
    ByteCount, Code, Error, INTERPRETER_TEMPLATE, Keep, OrgId, Result, RunAs, Shape, Template, TemplateFilter,
};
use mayfly_util::{blocking, detached};
use tokio::time::timeout;

use crate::service::front::Sandboxes;
use crate::images::sources::Saved;
use crate::images::built_in;
use crate::machine::interpreter;

/// Beyond what its own commands may take.
const BAKE_TIMEOUT: Duration = Duration::from_secs(600);

pub enum Chosen {
    BuiltIn(Arc<built_in::Template>),
    /// Its files are held.
    Own(Box<Item>, Arc<Hold>),
}

/// A root filesystem that a guest can boot.
#[derive(Debug, Clone)]
pub struct Root {
    pub digest: Digest,
    pub image: Image,
}

/// A template that a build starts from.
pub struct Parent {
    /// Of its version.
    pub digest: Digest,
    pub root: Digest,
    pub settings: Settings,
    pub hold: Arc<Hold>,
}

fn unknown(name: &str) -> Error {
    Code::UnknownTemplate.with(format!("there is no template {name:?}; every host has {:?}", built_in::NAMES))
}

impl Sandboxes {
    pub(crate) async fn choose(&self, org: &OrgId, name: &str) -> Result<Chosen> {
        if !built_in::RESERVED.contains(&name) {
            let hold = self.host.catalog.store.hold(org);
            if let Some(item) = self.host.catalog.open_template(&hold, org, name).await? {
                return Ok(Chosen::Own(Box::new(item), Arc::new(hold)));
            }
        }
        self.built_in.find(name).await.map_err(explain)?.map(Chosen::BuiltIn).ok_or_else(|| unknown(name))
    }

    pub async fn parent(&self, org: &OrgId, name: &str) -> Result<Parent> {
        Ok(match self.choose(org, name).await? {
            Chosen::BuiltIn(template) => {
                let root = template.digests[0];
                let hold = Arc::new(self.host.catalog.store.hold(org));
                let mark = (template.name == INTERPRETER_TEMPLATE).then(|| (interpreter::MARK.into(), "1".into()));
                let settings = Settings { env: mark.into_iter().collect(), ..Settings::default() };
                Parent { digest: root, root, settings, hold }
            }
            Chosen::Own(item, hold) => {
                let blueprint = item.built()?;
                if blueprint.disk.is_some() {
                    return Err(Error::invalid(format!("{name:?} is a prebuild, and nothing can be built on one")));
                }
                Parent { digest: blueprint.digest(), root: blueprint.root, settings: blueprint.settings.clone(), hold }
            }
        })
    }

    /// Verified, and unpacked if the cache does not have it. It must be held, or built in.
    pub async fn root(&self, hold: &Arc<Hold>, digest: Digest) -> Result<Root> {
        let own = self.built_in.image_of(digest);
        let hold = hold.clone();
        let image = blocking(move || own.map_or_else(|| hold.image(digest), Ok)).await.map_err(explain)?;
        Ok(Root { digest, image })
    }

    /// The guest that is saved for this shape. If there is none, one is baked, even if the caller leaves meanwhile.
    pub(crate) async fn bake_of(
        self: &Arc<Self>,
        caller: &Caller,
        item: &Item,
        hold: Arc<Hold>,
        shape: Shape,
    ) -> Result<Saved> {
        let basis = self.bakes.basis();
        let find = move |blueprint: &Blueprint, hold: Arc<Hold>, is_fresh| {
            let (_, contents) = blueprint.bakes.iter().find(|(of, baked)| *of == basis && baked.shape == shape)?;
            Some(Saved { contents: Arc::new(contents.clone()), hold, cold: false, is_fresh })
        };
        if let Some(saved) = find(item.built()?, hold.clone(), false) {
            return Ok(saved);
        }
        let turn = self.baking.lock(&format!("{} {shape:?}", item.id)).await;
        let service = self.clone();
        let caller = caller.clone();
        let version = item.name.clone();
        detached(async move {
            let catalog = &service.host.catalog;
            let _turn = turn;
            let item =
                catalog.open_template(&hold, &caller.org.id, &version).await?.ok_or_else(|| unknown(&version))?;
            if let Some(saved) = find(item.built()?, hold.clone(), true) {
                return Ok(saved);
            }
            let purpose = mayfly_types::new_id("bake");
            let WarmUp { steps, step_seconds, ready_seconds, .. } = &item.built()?.settings.warm_up;
            let limit = BAKE_TIMEOUT + Duration::from_secs(steps.len() as u64 * step_seconds + ready_seconds);
            let baked = timeout(limit, service.bake(&caller, &purpose, item.built()?, &hold, shape, &|_| {})).await;
            let baked = baked.unwrap_or_else(|_| Err(Code::Timeout.with(format!("it took more than {limit:?}"))));
            service.close_workshops(&purpose).await;
            let baked = baked.map_err(|error| error.code.with(format!("cannot bake the template: {error}")))?;
            let id = item.id.clone();
            let bake = (basis, baked.contents.clone());
            let added = baked.added;
            let allowance = service.allowance(&caller.org);
            service.host.ledger.write("bake", move |db| Catalog::add_bake(db, &id, allowance, bake, added)).await?;
            Ok(Saved { contents: Arc::new(baked.contents.clone()), hold: baked.share(), cold: false, is_fresh: true })
        })
        .await
    }

    fn describe_built_in(&self, template: &built_in::Template) -> Template {
        let aliases = self.built_in.aliases.iter().filter(|(_, target)| *target == template.name);
        Template {
            name: template.name.into(),
            aliases: aliases.map(|(alias, _)| alias.clone()).collect(),
            digest: format!("sha256:{}", template.digests[0]),
            owner: OrgId::system().to_string(),
            expires_at: None,
            defaults: Shape::default(),
            run_as: RunAs::default(),
            is_global: true,
            size_bytes: ByteCount(0),
            created_at: None,
            last_used_at: None,
        }
    }

    /// The built-in ones whose names nothing has taken, then the organization's by name. A sandbox's own key sees only the former.
    pub async fn templates(&self, caller: &Caller, filter: TemplateFilter) -> Result<Vec<Template>> {
        self.built_in.read_all().await;
        let org = caller.org.id.clone();
        let own = self.host.ledger.read(move |db| Catalog::templates(db, &org)).await?;
        let own = own.iter().filter(|_| caller.key.sandbox.is_none()).map(Item::describe_template);
        let own = own.collect::<Result<Vec<_>>>()?;
        let is_taken = |name: &str| {
            self.built_in.aliases.get(name).is_some_and(|target| target != name)
                || own.iter().any(|template| template.name == name)
        };
        let built_in = self.built_in.known().filter(|template| !is_taken(template.name));
        let mut all: Vec<_> = built_in.map(|template| self.describe_built_in(template)).collect();
        all.extend(own);
        all.dedup_by(|one, other| !filter.versions && one.name == other.name);
        Ok(all)
    }

    pub async fn template(&self, caller: &Caller, name: &str) -> Result<Template> {
        match self.choose(&caller.org.id, name).await? {
            Chosen::BuiltIn(template) => Ok(self.describe_built_in(&template)),
            Chosen::Own(item, _) => item.describe_template(),
        }
    }

    async fn own_versions(&self, caller: &Caller, name: &str) -> Result<Vec<Item>> {
        let org = caller.org.id.clone();
        let named = name.to_owned();
        match self.host.ledger.read(move |db| Catalog::versions(db, &org, &named)).await? {
            versions if !versions.is_empty() => Ok(versions),
            _ if built_in::NAMES.contains(&name) || self.built_in.aliases.contains_key(name) => {
                Err(Code::Conflict.with(format!("template {name:?} is built in, and cannot be changed")))
            }
            _ => Err(unknown(name)),
        }
    }

    pub async fn change_template(&self, caller: &Caller, name: &str, keep: Keep) -> Result<Template> {
        let current = self.own_versions(caller, name).await?.swap_remove(0);
        self.host.catalog.change_keep(caller, Class::Template, current.name, keep).await?.describe_template()
    }

    /// Every version that the name stands for. What has been made from them is not affected.
    pub async fn delete_template(&self, caller: &Caller, name: &str) -> Result<()> {
        let org = caller.org.id.clone();
        let named = name.to_owned();
        let mut outcome = Ok(());
        let doomed = self.host.ledger.read(move |db| Catalog::doomed_versions(db, &org, &named)).await?;
        let ready = match self.own_versions(caller, name).await {
            Err(error) if error.code == Code::UnknownTemplate && !doomed.is_empty() => Vec::new(),
            ready => ready?,
        };
        self.give_up_spares(Some(&caller.org.id)).await;
        // The current one goes last, so that no earlier one takes its place meanwhile.
        for version in doomed.iter().chain(ready.iter().rev()) {
            outcome = outcome.and(self.delete(caller, Class::Template, &version.name, false).await);
        }
        // A create that was under way may have brought its pool back.
        self.give_up_spares(Some(&caller.org.id)).await;
        outcome
    }
}
