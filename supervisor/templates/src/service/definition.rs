//! A template from a form: a Dockerfile, an image's name, an image archive, or a tar of a root.

use std::collections::BTreeMap;
use std::sync::Arc;

use mayfly_catalog::{Lifetime, Settings, WarmUp};
use mayfly_chunks::Digest;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{Build, BuildTemplate, Code, Error, IMAGE_PART, Result, SYSTEMD_VARIABLE, Step};
use serde_json::json;

use crate::input::context::Uploads;
use crate::input::dockerfile::Dockerfile;
use crate::input::options::{Cache, DEFAULT_READY_SECONDS, Options, parents};
use crate::service::builds::{BUILDER_VERSION, DEFAULT_TIMEOUT_SECONDS, Order};
use crate::service::prebuild::is_prebuild_name;
use crate::service::templates::Templates;
use crate::work::builder::ImageConfig;
use crate::work::flake;
use crate::work::image::Definition;
use crate::work::job::{Job, Product};

/// An error never repeats a value, since that may be a secret.
fn pairs(field: &str, entries: &[String]) -> Result<BTreeMap<String, String>> {
    let pair = |entry: &String| entry.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned()));
    entries
        .iter()
        .map(|entry| pair(entry).ok_or_else(|| Error::invalid(format!("`{field}` takes NAME=VALUE"))))
        .collect()
}

fn dockerfile(form: &BuildTemplate, uploads: &Uploads) -> Result<Dockerfile> {
    let is_only_flake = form.dockerfile.is_none() && form.image_ref.is_none() && uploads.image.is_none();
    let text = match (&form.dockerfile, &form.image_ref) {
        _ if form.flake.is_some() && is_only_flake => return Dockerfile::of_image("flake", flake::BASE_IMAGE),
        _ if form.flake.is_some() => {
            return Err(Error::invalid("`flake` goes with a context, and no Dockerfile or image"));
        }
        (Some(text), None) => text,
        (None, Some(image)) if uploads.image.is_none() => return Dockerfile::of_image("image_ref", image),
        (None, None) if uploads.image.is_some() => "FROM localhost/archive",
        (None, None) if uploads.has("rootfs") => "FROM scratch\nADD rootfs /",
        _ => {
            let choice = format!("`dockerfile`, `image_ref`, `flake`, the file `{IMAGE_PART}` and the file `rootfs`");
            return Err(Error::invalid(format!("give one of {choice}")));
        }
    };
    Dockerfile::new(text.as_bytes(), pairs("arg", &form.arg)?, form.target.clone())
}

/// Has a template start its image's `ENTRYPOINT` and `CMD`, and wait for its `HEALTHCHECK` unless it has a `ready`.
fn with_image_command(warm_up: WarmUp, image: &Settings) -> Result<WarmUp> {
    let config = ImageConfig::of(image)?;
    let command = config.command();
    if command.is_empty() {
        return Err(Error::invalid("`start_image` needs an image that has an ENTRYPOINT or a CMD"));
    }
    let step = Step { name: "the image's command".into(), commands: vec![command], user: None };
    Ok(WarmUp { steps: vec![step], ready: warm_up.ready.or(config.health_script()), ..warm_up })
}

impl Templates {
    /// Begins the files of one build.
    pub fn uploads(&self, caller: &Caller) -> Uploads {
        Uploads::new(self.host.catalog.clone(), caller.org.id.clone())
    }

    pub async fn build_template(
        self: &Arc<Self>,
        caller: &Caller,
        form: BuildTemplate,
        uploads: Uploads,
        idempotency_key: IdempotencyKey,
    ) -> Result<Build> {
        form.validate(self.host.now())?;
        caller.check_new_owner(form.owner.as_deref())?;
        if caller.is_developer() && is_prebuild_name(&form.name) {
            return Err(Code::Forbidden.with(format!("{} is a name of the kind that is kept for prebuilds", form.name)));
        }
        let no_cache = form.no_cache == Some(true);
        let options = Options {
            network: form.network(),
            secrets: pairs("secret", &form.secret)?,
            registry_auth: pairs("registry_auth", &form.registry_auth)?,
            pull: no_cache || form.pull == Some(true),
            cache: Cache::shared_if(!no_cache),
            only_templates: None,
            memory_mb: form.builder_memory_mb,
            disk_mb: form.builder_disk_mb,
        };
        options.validate()?;
        self.sandboxes.require_possible(&caller.org, form.shape())?;
        let file = dockerfile(&form, &uploads)?;
        let shape = form.shape();
        let previews = form.previews;
        let parents = parents(&self.sandboxes, &caller.org.id, &file, &options).await?;
        let warm_up = WarmUp {
            network: form.network(),
            steps: form.start.iter().map(|script| Step::shell("`start`", script)).collect(),
            step_seconds: 1,
            ready: form.ready.clone(),
            ready_seconds: form.ready_seconds.unwrap_or(DEFAULT_READY_SECONDS),
            ports: Vec::new(),
        };
        let bases: Vec<_> = parents.iter().map(|(name, parent)| (name, parent.digest)).collect();
        let mut inputs =
            json!([file.text, file.args, file.target, uploads.digests()?, bases, shape, previews, warm_up]);
        let definition = Definition {
            file,
            is_written_by_user: form.dockerfile.is_some(),
            dockerignore: form.dockerignore.clone(),
            flake: form.flake.clone(),
            context: uploads.context()?,
            archive: uploads.image,
            parents,
            options: options.clone(),
        };

        // Only a build to which one of these applies has it among its inputs, so that the digests of the others stay as they were.
        let has_systemd = form.systemd == Some(true);
        let starts_image = form.start_image == Some(true);
        let further_inputs = [
            has_systemd.then(|| json!("systemd")),
            starts_image.then(|| json!("start_image")),
            definition.needs_builder().then(|| json!([BUILDER_VERSION, form.dockerignore])),
            form.flake.as_ref().map(|shell| json!([shell, flake::host_inputs(&self.host.config)])),
        ];
        for input in further_inputs.into_iter().flatten() {
            inputs = json!([inputs, input]);
        }
        let order = Order {
            caller: caller.clone(),
            name: form.name.clone(),
            inputs: Digest::of(inputs.to_string().as_bytes()),
            source: None,
            is_forced: options.pull,
            is_awaited: true,
            lifetime: Lifetime {
                keep: form.keep(),
                unused_seconds: caller.org.retention.template_seconds,
                tags: form.tag.clone(),
            },
            timeout_seconds: form.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS),
            secrets: options.masked(),
        };

        let work = move |job: Arc<Job>| async move {
            let mut product = definition.build(&job).await?;
            if has_systemd {
                product.settings.env.insert(SYSTEMD_VARIABLE.into(), "1".into());
            }
            let warm_up = if starts_image { with_image_command(warm_up, &product.settings)? } else { warm_up };
            Ok(Product { settings: Settings { shape, previews, warm_up, ..product.settings }, ..product })
        };
        self.submit(order, idempotency_key, work).await
    }
}
