//! One version of an organization's template: what it was built from, its settings and its bakes.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use mayfly_chunks::Digest;
use mayfly_types::{NetworkPolicy, RunAs, Shape, Step, UseDatabase, Visibility};
use serde::{Deserialize, Serialize};

use crate::model::contents::Contents;
use crate::model::term::Rule;

/// How many bakes one version keeps. The bake of the template's own size is the last to go.
const MAX_BAKES: usize = 4;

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
    /// Without a script, the guest is ready once one of these ports is open, if that happens soon.
    pub ports: Vec<u16>,
}

/// What makes a template a prebuild.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Workspace {
    pub attach: Vec<Step>,
    /// Variables whose values have `${localEnv:NAME}` in them.
    pub local_env: BTreeMap<String, String>,
    /// The digest of all that it was built from but its source. A prebuild with the same digest can start from this one.
    pub definition: Option<Digest>,
    /// The digest of the directory that was sent, if it is of one. Then it is for the key that sent it alone.
    pub directory: Option<Digest>,
    /// Where the source is in the guest.
    pub checkout: String,
    /// The steps that start what the creation commands may need.
    pub boot: Vec<Step>,
    /// The steps that run for each new version of the source.
    pub update: Vec<Step>,
    /// The forwarded ports of its Compose services.
    pub service_ports: Vec<u16>,
    /// The paths on the repository's server from which its submodules were fetched with the token.
    pub submodules: BTreeSet<String>,
    /// The database that each environment of it gets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub database: Option<UseDatabase>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Settings {
    pub shape: Shape,
    pub env: BTreeMap<String, String>,
    pub run_as: RunAs,
    /// The image's `devcontainer.metadata`, for what is built on it.
    pub label: Option<String>,
    /// The whole `config` of the image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image_config: Option<serde_json::Value>,
    pub previews: Option<Visibility>,
    pub warm_up: WarmUp,
    pub workspace: Option<Workspace>,
}

/// What being replaced does to a version's expiry.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Retirement {
    /// Its time will be shortened.
    #[default]
    Shortens,
    /// Its time will not change, because somebody has chosen its expiry.
    Spares,
    /// It has been replaced, and had this rule.
    Shortened(Rule),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Blueprint {
    pub name: String,
    /// The digest of all that it was built from.
    pub inputs: Digest,
    /// The versions of templates that it was built on, unless `inputs` covers them.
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
    /// The bakes, oldest first. Each is stored with its basis: the digest of all that it depends on but its shape.
    pub bakes: Vec<(Digest, Contents)>,
    /// When it got each of its tags. No other version of its name has any of them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tags: BTreeMap<String, Timestamp>,
    /// Whether it was built for its tags alone. It is then current only while its name has no other kind of version.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_only_tagged: bool,
}

impl Blueprint {
    pub fn digest(&self) -> Digest {
        Digest::of(format!("{} {} {:?}", self.inputs, self.root, self.disk).as_bytes())
    }

    /// Names this version.
    pub fn version(&self) -> String {
        format!("{}@sha256:{}", self.name, self.digest())
    }

    /// Adds a bake. Those of another basis go, and so does the oldest if there are too many.
    pub(crate) fn add_bake(&mut self, basis: Digest, contents: Contents) {
        self.bakes.retain(|(other, baked)| *other == basis && baked.shape != contents.shape);
        if self.bakes.len() >= MAX_BAKES
            && let Some(oldest) = self.bakes.iter().position(|(_, baked)| baked.shape != self.settings.shape)
        {
            self.bakes.remove(oldest);
        }
        self.bakes.push((basis, contents));
    }

    /// Lists the files that it needs in the store, each once.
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
