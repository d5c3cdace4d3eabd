//! Reads devcontainer.json, the descriptions of features, and an image's metadata. It does no I/O.
//!
//! All three are a [`Layer`] of settings. [`merge`] lays them over each other by the specification's rules.
//! A key that cannot be honoured is an error or a warning, and either names it.

mod document;
mod features;
mod layer;
mod variables;

use std::collections::BTreeMap;

use mayfly_types::{Error, Result, limits};
use serde_json::Value;

use document::Document;
pub use document::text_of;
pub use features::{Feature, Origin, Request, dockerfile, in_order};
pub use layer::{Layer, Setup, merge};
pub use variables::{Folders, Room, with_local_env};

/// Where a repository's file is looked for first.
pub const PLACES: [&str; 2] = [".devcontainer/devcontainer.json", ".devcontainer.json"];

#[derive(Debug, Clone, PartialEq)]
pub enum Image {
    Named(String),
    /// The paths are as they were written: see [`Folders::within_repository`].
    Built {
        dockerfile: String,
        context: String,
        args: BTreeMap<String, String>,
        target: Option<String>,
    },
}

#[derive(Debug, Clone, PartialEq)]
pub struct DevContainer {
    pub image: Image,
    pub features: Vec<Request>,
    /// `overrideFeatureInstallOrder`.
    pub first_features: Vec<String>,
    pub folders: Folders,
    pub layer: Layer,
}

fn image(file: &mut Document) -> Result<Image> {
    let mut build = file.part("build")?;
    let dockerfile = build.take("dockerfile")?.or(file.take("dockerFile")?);
    let context = build.take("context")?.or(file.take("context")?).unwrap_or(".".into());
    let args = build.strings("args")?;
    let target = build.take("target")?;
    build.ignore(&["cacheFrom"], "layers are cached on the host");
    build.ignore(&["options"], "Docker does not do the build");
    file.warnings.extend(build.finish());
    match (dockerfile, file.take::<String>("image")?) {
        (Some(dockerfile), named) => {
            file.warnings.extend(named.map(|_| "`image` is ignored: there is a `build.dockerfile`".into()));
            let args = args.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
            Ok(Image::Built { dockerfile, context, args, target })
        }
        (None, Some(named)) => Ok(Image::Named(named)),
        (None, None) => Err(Error::invalid("it needs `image` or `build.dockerfile`")),
    }
}

/// `name` is that of the repository's directory.
pub fn read(file: &[u8], name: &str) -> Result<DevContainer> {
    let mut file = Document::parse(file)?;
    if file.take::<Value>("dockerComposeFile")?.is_some() {
        let instead = "use the image `mayfly/containers`, and run `docker compose up -d` in `postStartCommand`";
        return Err(mayfly_types::Code::Unsupported.with(format!("`dockerComposeFile` is not supported: {instead}")));
    }
    let mut folders = Folders::of(name);
    let room = &mut Room::default();
    // `workspaceFolder` is often a part of the checkout, such as one package of many.
    if let Some(folder) = file.take::<String>("workspaceFolder")? {
        folders.working = folders.expand(&folder, room, &mut file.warnings)?.trim_end_matches('/').into();
        limits::path(&folders.working)
            .map_err(|_| Error::invalid("`workspaceFolder` must be an absolute path below /"))?;
    }
    match file.take::<String>("workspaceMount")? {
        Some(mount) => folders.mount(&folders.expand(&mount, room, &mut file.warnings)?, &mut file.warnings),
        None if !format!("{}/", folders.working).starts_with(&format!("{}/", folders.checkout)) => {
            folders.checkout = folders.working.clone();
        }
        None => {}
    }
    limits::path(&folders.checkout)?;
    file.expand(&folders, room)?;
    let image = image(&mut file)?;
    let features = features::requests(&mut file, "features")?;
    let first_features = file.take("overrideFeatureInstallOrder")?.unwrap_or_default();
    file.ignore(&["initializeCommand"], "nothing of a repository's runs outside its sandbox");
    file.ignore(&["runArgs"], "the environment is a virtual machine, which Docker does not run");
    file.pass(&["name", "$schema", "secrets"]);
    Ok(DevContainer { image, features, first_features, folders, layer: Layer::of(file)? })
}

/// An image's `devcontainer.metadata` label.
pub fn read_label(label: &str, folders: &Folders) -> Result<Vec<Layer>> {
    let layers = match serde_json::from_str(label).map_err(Error::invalid)? {
        Value::Array(layers) => layers,
        layer => vec![layer],
    };
    let mut room = Room::default();
    let read = |value| {
        let mut document = Document::of(value, "")?;
        document.expand(folders, &mut room)?;
        document.pass(&["id"]);
        Layer::of(document).map(|layer| layer.from("the image"))
    };
    layers.into_iter().map(read).collect()
}

#[cfg(test)]
mod tests;
