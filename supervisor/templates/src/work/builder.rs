//! A machine that runs buildah, and turns an image into a root filesystem.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use base64::Engine;
use mayfly_catalog::{Catalog, Class, Settings};
use mayfly_chunks::Digest;
use mayfly_sandbox::{InternalSandbox, InternalSandboxSpec, Parent, Tail, as_root};
use mayfly_types::{
    AttachVolume, ByteCount, CONTAINERS_TEMPLATE, Code, CreateVolume, Error, Mib, Result, RunAs, Shape, limits,
};
use mayfly_util::{allocated_bytes, lock, run_blocking};
use serde::Deserialize;
use serde_json::json;

use crate::input::context::{self, Spool};
use crate::input::dockerfile::{Dockerfile, Progress};
use crate::input::options::Options;
use crate::work::job::Job;

/// A script whose arguments are a drive that holds a tar, and the directory to unpack it into.
pub const UNPACK: &str = r#"mkdir -p "$2" && tar --extract --no-same-owner --file "$1" --directory "$2""#;
/// The volume that holds an organization's layers and cache mounts.
const CACHE: &str = "mayfly-build-cache";
const CACHE_SIZE: Mib = Mib(32_768);
/// A host that cannot promise even this builds without the cache.
const LEAST_CACHE_SIZE: Mib = Mib(4096);
const STORAGE: &str = "/var/lib/containers";
const AUTHORITIES: &str = "/run/mayfly-ca.crt";
const AUTHORITY_VARIABLES: [&str; 6] =
    ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"];

/// Empties a cache that is nearly full, and removes what an interrupted build left in it.
const TIDY: &str = r#"set -e
[ "$(df --output=pcent "$1" | tr -dc 0-9)" -lt 70 ] || find "$1" -mindepth 1 -delete
mkdir -p "$TMPDIR"
find "$TMPDIR" -mindepth 1 -maxdepth 1 ! -name 'buildah-cache*' -exec rm -rf {} +
printf '[[registry]]\nlocation = "docker.io/mayfly"\nblocked = true\n' >/etc/containers/registries.conf.d/20-own.conf
! grep -qs '"id"' "$1/storage/overlay-containers/"*containers.json || buildah rm --all"#;

/// Makes a template an image without copying it: the image's one layer is a link to where the template is mounted.
/// Takes the name, the digest, the drive, and options for `buildah config`.
const LEND: &str = r#"set -e
name=localhost/mayfly/$1 image=localhost/lent:$2 mount=/lent/$2
mkdir -p "$mount"
mount -t erofs -o ro "$3" "$mount"
shift 3
buildah tag "$image" "$name" 2>/dev/null && exit
container=$(buildah from scratch)
echo "$image" >"$(buildah mount "$container")/lent"
buildah config "$@" "$container"
id=$(buildah commit --quiet --rm --format docker "$container")
layer=$(podman image inspect --format '{{.GraphDriver.Data.UpperDir}}' "$id")
rm -r "${layer:?}"
ln -s "$mount" "$layer"
buildah tag "$id" "$image" "$name""#;

/// Takes the drive and the archive's size.
const LOAD: &str = r#"set -eo pipefail
image=$(head -c "$2" "$1" | podman load --quiet | sed -n 's/^Loaded image[^:]*: //p' | head -n 1)
buildah tag "${image%%,*}" localhost/archive"#;

/// Takes the image and the drive.
const EXPORT: &str = r#"set -e
container=$(buildah from --pull=never "$1")
mkfs.erofs --quiet "$2" "$(buildah mount "$container")"
buildah rm "$container""#;

/// A built image, with as much of its configuration as a template has.
#[derive(Clone)]
pub struct Image {
    pub id: String,
    pub settings: Settings,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ImageConfig {
    env: Option<Vec<String>>,
    user: String,
    working_dir: String,
    labels: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct Inspection {
    architecture: String,
    config: ImageConfig,
}

pub struct Builder<'a> {
    job: &'a Job,
    pub sandbox: InternalSandbox,
    options: &'a Options,
    output: Arc<File>,
}

/// A machine with git, buildah and skopeo.
pub async fn sandbox_spec(job: &Job, options: &Options, drives: Vec<(Arc<File>, bool)>) -> Result<InternalSandboxSpec> {
    let sandboxes = &job.host.sandboxes;
    let root =
        sandboxes.root(job.hold(), sandboxes.parent(&job.caller.org.id, CONTAINERS_TEMPLATE).await?.root).await?;
    let cpu = std::thread::available_parallelism().map_or(1, |count| (count.get() as u64 / 2).clamp(1, 8));
    Ok(InternalSandboxSpec {
        purpose: job.id.clone(),
        template: job.name.clone(),
        root,
        disk: None,
        shape: Shape {
            cpu,
            memory_mb: options.memory_mb.unwrap_or(Mib(2048)),
            disk_mb: options.disk_mb.unwrap_or(Mib(16_384)),
        },
        network: options.network.clone(),
        env: BTreeMap::new(),
        run_as: RunAs::default(),
        volume: None,
        drives,
    })
}

/// An organization that has a quota of storage decides for itself whether to spend it on this.
async fn cache(job: &Job) -> Result<()> {
    let sandboxes = &job.host.sandboxes;
    let caller = &job.caller;
    match job.host.catalog.find(&caller.org.id, Class::Volume, CACHE).await {
        Err(error) if error.code == Code::NotFound && caller.org.quota.storage_mb.is_none() => {
            let volume = CreateVolume {
                name: CACHE.into(),
                size_mb: Some(job.host.catalog.disk.modest_size(CACHE_SIZE)?.max(LEAST_CACHE_SIZE)),
                from_volume: None,
                uid: Some(0),
                gid: None,
                owner: None,
                expires_at: None,
            };
            let allowance = sandboxes.allowance(&caller.org);
            let idempotency_key = Default::default();
            // This is a reason to build without the cache, and no fault of the build.
            job.host.catalog.disk.require_promisable(LEAST_CACHE_SIZE)?;
            job.host
                .catalog
                .create_volume(caller, volume, allowance, sandboxes.clone(), idempotency_key)
                .await
                .map(drop)
        }
        found => found.map(drop),
    }
}

impl<'a> Builder<'a> {
    /// `inputs` are its first drives.
    pub async fn open(
        job: &'a Job,
        options: &'a Options,
        inputs: Vec<Arc<File>>,
        parents: &BTreeMap<String, Parent>,
    ) -> Result<Self> {
        let sandboxes = &job.host.sandboxes;
        let first_parent = inputs.len();
        let (mut drives, output): (Vec<_>, _) =
            (inputs.into_iter().map(|file| (file, true)).collect(), context::blank(&job.host.catalog)?);
        for parent in parents.values() {
            let root = sandboxes.root(&parent.hold, parent.root).await?;
            drives.push((Arc::new(File::open(&root.image.path)?), true));
        }
        drives.push((output.clone(), false));
        job.say("Starting a builder");
        let open = async |volume| {
            let env = [("TMPDIR", format!("{STORAGE}/tmp")), ("REGISTRY_AUTH_FILE", "/run/build/auth.json".into())];
            let env = env.map(|(name, value)| (name.to_owned(), value)).into();
            sandboxes
                .open_internal(
                    &job.caller,
                    InternalSandboxSpec { env, volume, ..sandbox_spec(job, options, drives.clone()).await? },
                )
                .await
        };
        let cached = async {
            cache(job).await?;
            open(Some(AttachVolume { name: CACHE.into(), path: Some(STORAGE.into()), read_only: false })).await
        };
        let sandbox = match if options.uses_cache { Some(cached.await) } else { None } {
            Some(Err(error)) if error.code != Code::ImpossibleSize => {
                job.say(&format!("Building without the layer cache: {error}"));
                open(None).await?
            }
            Some(opened) => opened?,
            None => open(None).await?,
        };
        let builder = Self { job, sandbox, options, output };
        builder.script("prepare the layer cache", TIDY, &[STORAGE]).await?;
        builder.hand_over_secrets().await?;
        for (index, (name, parent)) in parents.iter().enumerate() {
            builder.lend(name, parent, first_parent + index).await?;
        }
        Ok(builder)
    }

    pub async fn script(&self, what: &str, script: &str, arguments: &[&str]) -> Result<String> {
        self.sandbox.answer(what, as_root([&["bash", "-c", script, "build"], arguments].concat())).await
    }

    /// Gives the builder its secrets. They are only in the guest's memory, which is never saved.
    async fn hand_over_secrets(&self) -> Result<()> {
        let encode = |(registry, login): (&String, &String)| {
            (registry.clone(), json!({"auth": base64::engine::general_purpose::STANDARD.encode(login)}))
        };
        let logins: serde_json::Value = self.options.registry_auth.iter().map(encode).collect();
        self.sandbox.write("/run/build/auth.json", json!({"auths": logins}).to_string()).await?;
        for (index, value) in self.options.secrets.values().enumerate() {
            self.sandbox.write(&format!("/run/build/secret{index}"), value.clone()).await?;
        }
        Ok(())
    }

    async fn lend(&self, name: &str, Parent { digest, settings, .. }: &Parent, drive: usize) -> Result<()> {
        let Settings { env, run_as, label, .. } = settings;
        let options = (env.iter().map(|(name, value)| format!("--env={name}={value}")))
            .chain(run_as.user.iter().map(|user| format!("--user={user}")))
            .chain(run_as.workdir.iter().map(|workdir| format!("--workingdir={workdir}")))
            .chain(label.iter().map(|label| format!("--label=devcontainer.metadata={label}")));
        let arguments: Vec<_> =
            [name.into(), digest.to_string(), self.sandbox.drive(drive)].into_iter().chain(options).collect();
        let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
        self.script(&format!("use mayfly/{name}"), LEND, &arguments).await?;
        Ok(())
    }

    /// Names it `archive`, beside the name that it has.
    pub async fn load(&self, archive: &Spool, drive: usize) -> Result<()> {
        self.job.say("Loading the image archive");
        self.script("load the image archive", LOAD, &[&self.sandbox.drive(drive), &archive.bytes.to_string()])
            .await
            .map(drop)
    }

    /// Builds an image. `name` is what an error calls the Dockerfile, if its user wrote it.
    pub async fn build(&self, file: &Dockerfile, name: Option<&str>, context: &str) -> Result<Image> {
        self.sandbox.write("/run/build/Dockerfile", file.text.clone()).await?;
        let fixed = "buildah build --layers --format=docker --network=host --identity-label=false \
                     --file=/run/build/Dockerfile --iidfile=/run/build/id";
        let mut argv: Vec<String> = fixed.split_whitespace().map(Into::into).collect();
        argv.extend(self.options.pull.then(|| "--pull=newer".into()));
        argv.extend(file.target.iter().map(|target| format!("--target={target}")));
        argv.extend(file.args.iter().map(|(name, value)| format!("--build-arg={name}={value}")));
        let secrets = self.options.secrets.keys().enumerate();
        argv.extend(secrets.map(|(index, id)| format!("--secret=id={id},src=/run/build/secret{index}")));
        if self.job.host.config.ca_file.is_some() {
            argv.push(format!("--volume=/etc/ssl/certs/ca-certificates.crt:{AUTHORITIES}:ro"));
            argv.extend(AUTHORITY_VARIABLES.map(|name| format!("--env={name}={AUTHORITIES}")));
        }
        argv.push(context.into());

        let progress = Mutex::new(None);
        let tail = Tail::default();
        let watch = |line: &str| {
            self.job.say(line);
            match Progress::parse(line) {
                Some(step) => (tail.clear(), *lock(&progress) = Some(step)).0,
                None => tail.push(line),
            }
        };
        let exit = self.sandbox.run(as_root(argv), &watch).await?;
        if exit.exit_code != 0 {
            let progress = lock(&progress).take();
            let line = name.zip(file.line_of(progress.as_ref())).inspect(|(_, line)| self.job.blame_line(*line));
            let place = line.map(|(name, line)| format!("{name} line {line}: ")).unwrap_or_default();
            let what = progress.map_or("the build".into(), |step| format!("`{:.200}`", step.instruction));
            // buildah runs a step in a cgroup of its own, and hides how it ended.
            let is_out_of_memory = self.sandbox.has_run_out_of_memory().await;
            let ending = if is_out_of_memory { "ran out of memory: raise `builder_memory_mb`" } else { "failed" };
            return Err(tail.after(format!("{place}{what} {ending}")));
        }
        self.inspect().await
    }

    async fn inspect(&self) -> Result<Image> {
        let script = r#"set -e; cat "$1"; echo; skopeo inspect --config "containers-storage:$(cut -d: -f2 "$1")""#;
        let answer = self.script("read the image", script, &["/run/build/id"]).await?;
        let (id, inspection) = answer.split_once('\n').unwrap_or_default();
        let Inspection { architecture, config } = serde_json::from_str(inspection).map_err(Error::internal)?;
        if architecture != "amd64" {
            return Err(Code::Unsupported.with(format!("the image is for {architecture:.40}, and sandboxes are amd64")));
        }
        let pairs = config.env.iter().flatten().filter_map(|pair| pair.split_once('='));
        let env =
            pairs.filter(|(_, value)| *value != AUTHORITIES).map(|(name, value)| (name.into(), value.into())).collect();
        let [user, workdir] = [config.user, config.working_dir].map(|text| Some(text).filter(|text| !text.is_empty()));
        limits::env("the image's ENV", &env)?;
        limits::text("the image's id", id, limits::NAME_BYTES)?;
        if let Some(user) = &user {
            limits::text("USER", user, limits::NAME_BYTES)?;
        }
        if let Some(workdir) = &workdir {
            limits::text("WORKDIR", workdir, limits::PATH_BYTES)?;
        }
        let label = config.labels.and_then(|mut labels| labels.remove("devcontainer.metadata"));
        if let Some(label) = &label {
            limits::text("devcontainer.metadata", label, limits::ARGUMENT_BYTES - 64)?;
        }
        let settings = Settings { env, run_as: RunAs { user, workdir }, label, ..Settings::default() };
        Ok(Image { id: id.trim_start_matches("sha256:").into(), settings })
    }

    /// The root of a template that was made of the same image, now held.
    async fn known_root(&self, image: &str) -> Result<Option<Digest>> {
        let host = &self.job.host;
        let org = self.job.caller.org.id.clone();
        let all = host.ledger.read(move |db| Catalog::templates(db, &org)).await?;
        let Some(same) = all.iter().find(|item| item.built().is_ok_and(|one| one.image.as_deref() == Some(image)))
        else {
            return Ok(None);
        };
        let held = host.catalog.open_template(self.job.hold(), &self.job.caller.org.id, &same.name).await?;
        held.map(|item| Ok(item.built()?.root)).transpose()
    }

    /// Gives the root filesystem, which the job then holds. The machine is disposed of.
    pub async fn export(self, image: &str) -> Result<Digest> {
        if let Some(root) = self.known_root(image).await? {
            self.job.say("The image has not changed");
            return Ok(root);
        }
        self.job.say("Making the root filesystem");
        let drive = self.sandbox.drive(self.sandbox.drives() - 1);
        self.script("make the root filesystem", EXPORT, &[image, &drive]).await?;
        self.job.close().await;
        let written = ByteCount(allocated_bytes(&self.output.metadata()?));
        let _room = self.job.host.catalog.disk.claim(written)?;
        let output = self.output;
        let hold = self.job.hold().clone();
        let store = move || {
            // The only part of it that the host reads: where its superblock has the number of 4 KiB blocks.
            let mut blocks = [0; 4];
            output.read_exact_at(&mut blocks, 1024 + 36)?;
            context::trim(&output, u64::from(u32::from_le_bytes(blocks)) * 4096)?;
            let mut intake = hold.intake();
            anyhow::Ok((intake.file(&output)?, intake.finish()?))
        };
        let (root, added) = run_blocking(store).await?;
        self.job.count(added);
        Ok(root)
    }
}
