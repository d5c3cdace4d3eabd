//! Builds a template's root filesystem from a Dockerfile.

use std::collections::BTreeMap;

use mayfly_catalog::Settings;
use mayfly_sandbox::Parent;
use mayfly_types::Result;

use crate::input::context::Spool;
use crate::input::dockerfile::Dockerfile;
use crate::input::options::Options;
use crate::work::builder::{Builder, UNPACK};
use crate::work::job::{Job, Product};

/// Gives the root and the settings of a template that is used as it is. The job then holds the root.
pub fn inherit(job: &Job, parent: &Parent) -> Product {
    job.hold().pin(&[parent.root]);
    let Settings { env, run_as, label, .. } = parent.settings.clone();
    Product {
        image: None,
        root: parent.root,
        disk: None,
        settings: Settings { env, run_as, label, ..Settings::default() },
    }
}

pub struct Definition {
    pub file: Dockerfile,
    pub is_written_by_user: bool,
    pub context: Option<Spool>,
    pub archive: Option<Spool>,
    pub parents: BTreeMap<String, Parent>,
    pub options: Options,
}

impl Definition {
    pub async fn build(&self, job: &Job) -> Result<Product> {
        if let Some(parent) = self.file.only_base().and_then(|name| self.parents.get(&name)) {
            return Ok(inherit(job, parent));
        }
        let inputs: Vec<_> = self.context.iter().chain(&self.archive).map(|spool| spool.file.clone()).collect();
        let builder = Builder::open(job, &self.options, inputs.clone(), &self.parents).await?;
        match self.context {
            Some(_) => builder.script("unpack the context", UNPACK, &[&builder.sandbox.drive(0), "/context"]).await?,
            None => builder.script("make the context", "mkdir /context", &[]).await?,
        };
        if let Some(archive) = &self.archive {
            builder.load(archive, inputs.len() - 1).await?;
        }
        let image = builder.build(&self.file, self.is_written_by_user.then_some("Dockerfile"), "/context").await?;
        let root = builder.export(&image.id).await?;
        Ok(Product { image: Some(image.id), root, disk: None, settings: image.settings })
    }
}
