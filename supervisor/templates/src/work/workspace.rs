//! From a checkout to a prebuild: its image with its features, then a disk with the repository and all that the
//! creation commands did.

use mayfly_catalog::{Settings, WarmUp, Workspace};
use mayfly_devcontainer::{Image, Layer, Setup, merge, read_label};
use mayfly_sandbox::{InternalSandboxSpec, as_root};
use mayfly_types::{Exec, Result, RunAs, limits};

use crate::input::dockerfile::Dockerfile;
use crate::input::options::{DEFAULT_READY_SECONDS, Options, parents};
use crate::work::builder::{Builder, UNPACK};
use crate::work::checkout::{Checkout, PLACE};
use crate::work::image::inherit;
use crate::work::job::{Job, Product};
use crate::work::{features, probe};

/// How long a `postStartCommand` that neither ends nor opens a port holds up the next.
const START_SECONDS: u64 = 60;

/// Editors come in by SSH, and few images have a server. One that cannot get it is still of use.
const ADD_SSH: &str = "RUN [ -x /usr/sbin/sshd ] || { \
    if command -v apt-get; then apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends openssh-server; \
    elif command -v apk; then apk add --quiet openssh-server-pam && ln -sf sshd.pam /usr/sbin/sshd; \
    elif command -v dnf; then dnf install --quiet --assumeyes openssh-server; fi; rm -f /etc/ssh/ssh_host_*; [ -x /usr/sbin/sshd ]; }\n";

/// Takes the drive, the directory and its owner. The image's own tools run it.
const INSTALL: &str = r#"set -e
mkdir -p "$2"
tar -xf "$1" -C "$2"
case $3 in *:*) chown -Rh "$3" "$2" ;; *) chown -Rh "$3:$(id -g "$3" 2>/dev/null || echo "$3")" "$2" ;; esac
[ -x /usr/sbin/sshd ] || echo 'no server'"#;

fn add_up(checkout: &Checkout, image: &Settings, features: Vec<Layer>) -> Result<Setup> {
    let label = image.label.as_ref().map(|label| read_label(label, &checkout.definition.folders)).transpose();
    let label = label.map_err(|error| error.code.with(format!("the image's devcontainer.metadata: {error}")))?;
    let layers = [label.unwrap_or_default(), features, vec![checkout.definition.layer.clone()]].concat();
    merge(&layers, image.env.clone(), image.run_as.user.clone())
}

async fn image(job: &Job, checkout: &Checkout, options: &Options) -> Result<(Product, Setup)> {
    let parents = parents(&job.host.sandboxes, &job.caller.org.id, &checkout.dockerfile, options).await?;
    job.depend_on(&parents);
    let only_base = checkout.dockerfile.only_base().filter(|_| checkout.definition.features.is_empty());
    if let Some(parent) = only_base.and_then(|name| parents.get(&name)) {
        return Ok((inherit(job, parent), add_up(checkout, &parent.settings, Vec::new())?));
    }
    let builder = Builder::open(job, options, vec![checkout.tar.clone()], &parents).await?;
    builder.script("unpack the repository", UNPACK, &[&builder.sandbox.drive(0), PLACE]).await?;
    let features = features::gather(job, &builder, checkout).await?;
    let base = match &checkout.definition.image {
        Image::Named(_) => builder.build(&checkout.dockerfile, None, features::PLACE).await?,
        Image::Built { dockerfile, context, .. } => {
            builder.build(&checkout.dockerfile, Some(dockerfile), &checkout.place("build.context", context)?).await?
        }
    };
    let layers: Vec<_> = features.iter().map(|feature| feature.layer.clone()).collect();
    let Setup { container_user, user, .. } = add_up(checkout, &base.settings, layers.clone())?;
    let installs = mayfly_devcontainer::dockerfile(&features, [container_user.as_deref(), user.as_deref()])?;
    let add = async |image: &str, instructions: &str| {
        let text = format!("FROM {image}\nUSER 0\n{instructions}");
        builder.build(&Dockerfile::new(text.as_bytes(), Default::default(), None)?, None, features::PLACE).await
    };
    let with_features = if installs.is_empty() { base.clone() } else { add(&base.id, &installs).await? };
    // A failure leaves no layer in the cache, so the next build tries again. The lack is warned of later.
    let whole = add(&with_features.id, ADD_SSH).await.unwrap_or(with_features);
    let settings = Settings { env: whole.settings.env, ..base.settings };
    let root = builder.export(&whole.id).await?;
    let setup = add_up(checkout, &settings, layers)?;
    Ok((Product { image: Some(whole.id), root, disk: None, settings }, setup))
}

/// The secrets reach the creation commands alone. Their machine's memory is not kept.
pub async fn build(job: &Job, checkout: &Checkout, options: &Options) -> Result<Product> {
    for warning in &checkout.definition.layer.warnings {
        job.warn(warning);
    }
    let sandboxes = &job.host.sandboxes;
    let folders = &checkout.definition.folders;
    let possible = |setup: &Setup| {
        let possible = setup.shape.validate().and_then(|()| sandboxes.require_possible(&job.caller.org, setup.shape));
        possible.map_err(|error| error.code.with(format!("`hostRequirements`: {error}")))
    };
    possible(&add_up(checkout, &Settings::default(), Vec::new())?)?;
    let (product, mut setup) = image(job, checkout, options).await?;
    possible(&setup)?;
    for warning in &setup.warnings {
        job.warn(warning);
    }
    job.close().await;

    job.say(&format!("Putting the repository in {}", folders.checkout));
    let run_as = RunAs { user: setup.user.clone(), workdir: Some(folders.working.clone()) };
    let sandbox_spec = InternalSandboxSpec {
        purpose: job.id.clone(),
        template: job.name.clone(),
        root: sandboxes.root(job.hold(), product.root).await?,
        disk: None,
        shape: setup.shape,
        network: options.network.clone(),
        env: setup.env.clone(),
        run_as: run_as.clone(),
        volume: None,
        drives: vec![(checkout.tar.clone(), true)],
    };
    let sandbox = sandboxes.open_internal(&job.caller, sandbox_spec).await?;
    let install = [
        "/bin/sh",
        "-c",
        INSTALL,
        "install",
        &sandbox.drive(0),
        &folders.checkout,
        setup.user.as_deref().unwrap_or("0"),
    ];
    if !sandbox.answer("put the repository in the image, which needs sh and tar", as_root(install)).await?.is_empty() {
        job.warn("the image has no OpenSSH server and none could be installed, so `mayfly ssh` will not work");
    }
    let mut probed = Default::default();
    if let Some(flags) = setup.probe {
        probed = probe::variables(&sandbox, flags).await.unwrap_or_else(|error| {
            job.warn(&format!("`userEnvProbe` is ignored: {error}"));
            probed
        });
    }
    // The definition's own have the last word, but for PATH, which has them in it.
    probed.retain(|name, _| name == "PATH" || !setup.env.contains_key(name));
    setup.env.extend(probed.clone());
    limits::env("the environment, with the shell's variables,", &setup.env)?;
    let has_late_values = !(options.secrets.is_empty() && setup.local_env.is_empty());
    if has_late_values && !setup.start.is_empty() {
        job.warn(
            "`postStartCommand` gets no secret and no `${localEnv:…}`: what needs one belongs in `postAttachCommand`",
        );
    }
    let with_secrets = Exec { env: probed.into_iter().chain(options.secrets.clone()).collect(), ..Exec::default() };
    for step in &setup.create {
        sandbox.perform(step, &with_secrets, &|line| job.say(line)).await?;
    }
    let (disk, added) = sandbox.save_disk(&job.writing).await?;
    job.count(added);

    let Setup { shape, env, local_env, ports, start, attach, ready, ready_seconds, previews, .. } = setup;
    let warm_up = WarmUp {
        network: options.network.clone(),
        steps: start,
        step_seconds: START_SECONDS,
        ready,
        ready_seconds: ready_seconds.unwrap_or(DEFAULT_READY_SECONDS),
        ports,
    };
    let workspace = Some(Workspace { attach, local_env });
    Ok(Product {
        disk: Some(disk),
        settings: Settings { shape, env, run_as, label: None, previews, warm_up, workspace },
        ..product
    })
}
