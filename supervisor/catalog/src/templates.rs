//! An organization's templates in the catalogue. Each version is an item named `NAME@DIGEST`, with its bakes.

use std::collections::BTreeMap;

use jiff::Timestamp;
use mayfly_chunks::{Digest, Hold};
use mayfly_ledger::resource::Resource;
use mayfly_ledger::{Connection, Result};
use mayfly_tenancy::Caller;
use mayfly_tenancy::events::Act;
use mayfly_types::{ByteCount, Code, Error, Keep, NetworkPolicy, OrgId, RunAs, Shape, Step, Template, Visibility};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::catalogue::{self, Allowance, Class, Item, select};
use crate::{Catalog, Contents, Rule, kind, references};

/// Of one version. The one of its own size is the last to go.
const MAX_BAKES: usize = 4;
/// How long a version is kept unused once another has replaced it.
const REPLACED_SECONDS: u64 = 7 * 24 * 3600;
/// Each push replaces a prebuild.
const REPLACED_PREBUILD_SECONDS: u64 = 24 * 3600;
const MIN_DIGEST_DIGITS: usize = 12;

/// What runs in a guest before it is saved.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct WarmUp {
    pub network: NetworkPolicy,
    pub steps: Vec<Step>,
    /// How long a step may hold up the next.
    pub step_seconds: u64,
    /// A script that must succeed.
    pub ready: Option<String>,
    pub ready_seconds: u64,
    /// Without a script, it is ready once one of these is open, if that is soon.
    pub ports: Vec<u16>,
}

/// What makes a template a prebuild.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Workspace {
    pub attach: Vec<Step>,
    /// Variables whose values have `${localEnv:NAME}` in them.
    pub local_env: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Settings {
    pub shape: Shape,
    pub env: BTreeMap<String, String>,
    pub run_as: RunAs,
    /// The image's `devcontainer.metadata`, for what is built on it.
    pub label: Option<String>,
    pub previews: Option<Visibility>,
    pub warm_up: WarmUp,
    pub workspace: Option<Workspace>,
}

/// What being replaced does to a version's expiry.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Retirement {
    #[default]
    Shortens,
    /// Somebody has chosen its expiry.
    Spares,
    /// It has been replaced, and had this rule.
    Shortened(Rule),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Blueprint {
    pub name: String,
    /// Of all that it was built from.
    pub inputs: Digest,
    /// The versions of templates that it was built on, if they are not among those.
    pub parents: BTreeMap<String, Digest>,
    /// The builder's name for the image that `root` was made of, if later builds may rely on that.
    pub image: Option<String>,
    pub root: Digest,
    /// What its sandboxes' disks start as.
    pub disk: Option<Digest>,
    pub settings: Settings,
    pub warnings: Vec<String>,
    /// The latest version is the current one.
    pub built_at: Timestamp,
    pub retirement: Retirement,
    /// Oldest first, each with a digest of what else it depends on than its shape.
    pub bakes: Vec<(Digest, Contents)>,
}

impl Blueprint {
    pub fn digest(&self) -> Digest {
        Digest::of(format!("{} {} {:?}", self.inputs, self.root, self.disk).as_bytes())
    }

    /// Names this version.
    pub fn version(&self) -> String {
        format!("{}@sha256:{}", self.name, self.digest())
    }

    pub fn files(&self) -> Vec<Digest> {
        let baked = self.bakes.iter().flat_map(|(_, contents)| contents.files());
        let mut files = vec![self.root];
        for file in self.disk.into_iter().chain(baked) {
            if !files.contains(&file) {
                files.push(file);
            }
        }
        files
    }
}

impl Item {
    pub fn template(caller: &Caller, blueprint: Blueprint, added: ByteCount, now: Timestamp) -> Self {
        let item = Self::new(Class::Template, &caller.org.id, &caller.key.id, caller.name(), now);
        Self { name: blueprint.version(), blueprint: Some(blueprint), added, held: added, ..item }
    }

    pub fn built(&self) -> Result<&Blueprint, Error> {
        self.blueprint.as_ref().ok_or_else(|| Error::internal(format!("{} is no template", self.name)))
    }

    pub fn describe_template(&self) -> Result<Template, Error> {
        let blueprint = self.built()?;
        Ok(Template {
            name: blueprint.name.clone(),
            aliases: Vec::new(),
            digest: format!("sha256:{}", blueprint.digest()),
            owner: self.owner.clone(),
            expires_at: self.expires_at(),
            defaults: blueprint.settings.shape,
            run_as: blueprint.settings.run_as.clone(),
            is_global: false,
            size_bytes: self.held,
            created_at: Some(self.created_at),
            last_used_at: Some(self.used_at),
        })
    }

    fn retire_version(&mut self, now: Timestamp) {
        let Some(blueprint) = self.blueprint.as_mut().filter(|one| one.retirement == Retirement::Shortens) else {
            return;
        };
        let grace = if blueprint.settings.workspace.is_some() { REPLACED_PREBUILD_SECONDS } else { REPLACED_SECONDS };
        if !matches!(self.term.rule, Rule::After(seconds) if seconds <= grace) {
            blueprint.retirement = Retirement::Shortened(self.term.rule);
            self.term.rule = Rule::After(grace);
            self.term.since = Some(now);
        }
    }

    fn reinstate_version(&mut self) {
        if let Some(Blueprint { retirement, .. }) = &mut self.blueprint
            && let Retirement::Shortened(rule) = *retirement
        {
            self.term.rule = rule;
            *retirement = Retirement::Shortens;
        }
    }
}

fn newest_first(mut items: Vec<Item>) -> Vec<Item> {
    let order = |item: &Item| item.blueprint.as_ref().map(|one| (one.name.clone(), std::cmp::Reverse(one.built_at)));
    items.sort_by_key(order);
    items
}

impl Catalog {
    /// Every version of every template, by name.
    pub fn templates(db: &Connection, org: &OrgId) -> Result<Vec<Item>> {
        select(db, "org = ? AND kind = 'template' AND state = 'ready'", [org.as_str()]).map(newest_first)
    }

    /// Those that `NAME` or `NAME@DIGEST` stands for, the current one first. The start of a digest is enough.
    pub fn versions(db: &Connection, org: &OrgId, named: &str) -> Result<Vec<Item>> {
        Self::versions_in(db, org, named, "state != 'deleting' AND state = 'ready'")
    }

    /// The same for those whose deletion has begun.
    pub fn doomed_versions(db: &Connection, org: &OrgId, named: &str) -> Result<Vec<Item>> {
        Self::versions_in(db, org, named, "state = 'deleting'")
    }

    fn versions_in(db: &Connection, org: &OrgId, named: &str, state: &str) -> Result<Vec<Item>> {
        let prefix = match named.split_once('@').map(|(name, digest)| (name, digest.trim_start_matches("sha256:"))) {
            None => format!("{named}@"),
            Some((name, digest)) if digest.len() >= MIN_DIGEST_DIGITS => format!("{name}@sha256:{digest}"),
            Some(_) => return Ok(Vec::new()),
        };
        let condition = format!("org = ? AND kind = 'template' AND name >= ?2 AND name < ?2 || '~' AND {state}");
        select(db, &condition, (org.as_str(), prefix)).map(newest_first)
    }

    /// For a version that has been deleted on request. If another is current now, it is kept as it was before.
    pub(crate) fn roll_back(db: &Connection, deleted: &Item) -> Result<()> {
        let Some(Blueprint { name, .. }) = &deleted.blueprint else { return Ok(()) };
        Self::versions(db, &deleted.org, name)?.into_iter().take(1).try_for_each(|mut current| {
            current.reinstate_version();
            current.update(db)
        })
    }

    /// Finds a template, and holds its files.
    pub async fn open_template(&self, hold: &Hold, org: &OrgId, named: &str) -> Result<Option<Item>, Error> {
        let mut pinned = Vec::new();
        loop {
            let org = org.clone();
            let named = named.to_owned();
            let found = self.ledger.read(move |db| Self::versions(db, &org, &named)).await?.into_iter().next();
            // Only what the ledger names after the pin is sure to be whole.
            match found.as_ref().map(Item::files) {
                Some(files) if files != pinned => pinned = files,
                _ => return Ok(found),
            }
            hold.pin(&pinned);
        }
    }

    /// Makes a version the current one, and adds it if it is new. Its files must be held until this has committed.
    /// `unused_seconds` is how long it is kept unused, unless `keep` says when it expires.
    pub fn publish_template(
        db: &Connection,
        act: &Act,
        allowance: Allowance,
        built: Item,
        (keep, unused_seconds): (Keep, Option<u64>),
    ) -> Result<()> {
        let mut versions = Self::versions(db, &act.org, &built.built()?.name)?;
        let is_current = versions.first().is_some_and(|current| current.name == built.name);
        let known = versions.iter().position(|version| version.name == built.name).map(|at| versions.remove(at));
        if let Some(replaced) = versions.first_mut().filter(|_| !is_current) {
            replaced.retire_version(act.at);
            replaced.update(db)?;
        }
        let is_new = known.is_none();
        let mut item = known.unwrap_or(built.clone());
        if is_new {
            item.term.rule = Rule::after(unused_seconds);
        }
        item.reinstate_version();
        // A forced build may come to the same root, and its bake is the newer.
        item.blueprint = Some(Blueprint { retirement: item.built()?.retirement, ..built.built()?.clone() });
        item.keep(keep);
        item.used_at = act.at;
        item.term.since = Some(act.at);
        // Later than every other, even if the clock has been set back.
        let latest = versions.first().and_then(|other| other.blueprint.as_ref()).map(|other| other.built_at);
        let built_at = latest.map_or(act.at, |at| act.at.max(at + std::time::Duration::from_millis(1)));
        item.blueprint.iter_mut().for_each(|blueprint| blueprint.built_at = built_at);
        if !is_new {
            item.update(db)?;
            return references::replace(db, &item.org, &Resource::new(kind::SAVED_STATE, &item.id), &item.files());
        }
        allowance.admit(db, &item.org, Some(Class::Template), item.added)?;
        item.insert(db)?;
        references::add(db, &item.org, &item.id, Resource::new(kind::SAVED_STATE, &item.id), &item.files())?;
        item.log(db, act, "created", json!({"size_bytes": item.added}))
    }

    /// Its files must be held until this has committed. Those of another basis go.
    pub fn add_bake(
        db: &Connection,
        id: &str,
        allowance: Allowance,
        bake: (Digest, Contents),
        added: ByteCount,
    ) -> Result<()> {
        let Some(mut item) = catalogue::by_id(db, id)?.filter(|item| item.state == crate::State::Ready) else {
            return Err(Code::UnknownTemplate.with("the template has been deleted").into());
        };
        let (basis, contents) = bake;
        allowance.admit(db, &item.org, None, added)?;
        item.held.0 += added.0;
        if let Some(Blueprint { bakes, settings, .. }) = &mut item.blueprint {
            bakes.retain(|(other, baked)| *other == basis && baked.shape != contents.shape);
            let oldest = bakes.iter().position(|(_, baked)| baked.shape != settings.shape);
            if let Some(oldest) = oldest.filter(|_| bakes.len() >= MAX_BAKES) {
                bakes.remove(oldest);
            }
            bakes.push((basis, contents));
        }
        item.update(db)?;
        references::replace(db, &item.org, &Resource::new(kind::SAVED_STATE, id), &item.files())
    }

    /// Its time starts again.
    pub fn touch_template(db: &Connection, org: &OrgId, version: &str, now: Timestamp) -> Result<()> {
        Self::versions(db, org, version)?.into_iter().try_for_each(|mut item| {
            item.used_at = now;
            item.term.since = Some(now);
            item.update(db)
        })
    }
}
