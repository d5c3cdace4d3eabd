//! A prebuild's first machine: it fetches the commit, and reads its definition. Nothing of the repository's runs there.

use std::fs::File;
use std::sync::Arc;

use mayfly_devcontainer::{DevContainer, Image, PLACES};
use mayfly_sandbox::{InternalSandbox, as_root};
use mayfly_types::{Error, Result, Source, limits};

use crate::input::context::{self, Spool};
use crate::input::dockerfile::Dockerfile;
use crate::input::git::Remote;
use crate::input::options::Options;
use crate::work::builder;
use crate::work::builder::UNPACK;
use crate::work::fetch_permits::gateway_url;
use crate::work::job::Job;

/// Where a machine of the build's own has the repository.
pub const PLACE: &str = "/repository";
const DEFAULT: &str = r#"{"image": "mayfly/base", "remoteUser": "user"}"#;

/// Takes the directory, the URL, the gateway's, the commit, the branch, and whether it goes on using the gateway.
const FETCH: &str = r#"set -e
git init --quiet --initial-branch=main "$1"
cd "$1"
git remote add origin "$2"
git config "http.$3.proxy" ""
git fetch --quiet --tags "$3" '+refs/heads/*:refs/remotes/origin/*' "$4"
rm .git/FETCH_HEAD
if [ -z "$5" ]; then git checkout --quiet --detach "$4"; else
  git checkout --quiet -B "$5" "$4"
  git config "branch.$5.remote" origin
  git config "branch.$5.merge" "refs/heads/$5"
fi
# Otherwise a pull request's commits would count as work that has not been pushed.
[ -n "$(git for-each-ref --contains "$4" refs/remotes)" ] || git update-ref refs/remotes/prebuild/head "$4"
[ "$6" = false ] || git remote set-url origin "$3"
! grep -qs filter=lfs .gitattributes || echo lfs
[ ! -e .gitmodules ] || GIT_TERMINAL_PROMPT=0 git -c "remote.origin.url=$2" submodule --quiet update --init --recursive || echo submodules"#;

pub enum Origin {
    Commit(Source, Remote),
    /// A tar.
    Directory(Spool),
}

pub struct Checkout {
    /// A tar of the whole repository.
    pub tar: Arc<File>,
    pub definition: DevContainer,
    /// The directory of the devcontainer.json, within the repository.
    directory: String,
    pub dockerfile: Dockerfile,
}

async fn fetch(job: &Job, sandbox: &InternalSandbox, source: &Source, remote: &Remote, tar: &File) -> Result<()> {
    job.say(&format!("Fetching {} from {}", source.commit, source.url));
    let branch = source.branch.clone().unwrap_or_default();
    let keeps_gateway = source.trusted && remote.login.is_some();
    let arguments = [PLACE, &source.url, &gateway_url(), &source.commit, &branch, &keeps_gateway.to_string()];
    let fetching = job.fetch_permits.grant(sandbox.id(), remote.clone());
    let lacks =
        sandbox.answer("fetch the commit", as_root([&["sh", "-c", FETCH, "fetch"][..], &arguments].concat())).await?;
    drop(fetching);
    for lack in lacks.lines() {
        job.warn(match lack {
            "lfs" => "files in Git LFS are not fetched",
            _ => "submodules could not be fetched: they do not get the repository's token",
        });
    }
    let pack = r#"set -o pipefail; tar --create --directory "$1" . | tee "$2" | wc -c"#;
    let size =
        sandbox.answer("pack the checkout", as_root(["bash", "-c", pack, "pack", PLACE, &sandbox.drive(0)])).await?;
    context::trim(tar, size.trim().parse().map_err(Error::internal)?)
}

/// Finds the devcontainer.json, and gives its path within the repository and its content.
async fn find_definition(sandbox: &InternalSandbox, named: Option<&str>) -> Result<Option<(String, Vec<u8>)>> {
    let read = async |path: &str| {
        let found = sandbox.read(&format!("{PLACE}/{path}"), limits::DEFINITION_BYTES).await?;
        Ok::<_, Error>(found.map(|file| (path.to_owned(), file)))
    };
    if let Some(path) = named {
        return read(path).await?.ok_or_else(|| Error::invalid(format!("the repository has no {path:?}"))).map(Some);
    }
    for path in PLACES {
        if let Some(found) = read(path).await? {
            return Ok(Some(found));
        }
    }
    let list = r#"cd "$0"; for file in .devcontainer/*/devcontainer.json; do [ ! -e "$file" ] || echo "$file"; done"#;
    match sandbox
        .answer("look for a devcontainer.json", as_root(["sh", "-c", list, PLACE]))
        .await?
        .lines()
        .collect::<Vec<_>>()[..]
    {
        [] => Ok(None),
        [path] => read(path).await,
        ref several => Err(Error::invalid(format!(
            "the repository has several definitions, so give `config`: {}",
            several.join(", ")
        ))),
    }
}

impl Checkout {
    /// Where a path of the devcontainer.json is in a machine that has the repository at `PLACE`.
    pub fn place(&self, key: &str, path: &str) -> Result<String> {
        Ok(format!("{PLACE}/{}", self.definition.folders.within_repository(key, &self.directory, path)?))
    }

    /// `name` is that of the repository's directory, and `config` the path of its devcontainer.json.
    pub async fn make(job: &Job, origin: &Origin, name: &str, config: Option<&str>, options: &Options) -> Result<Self> {
        let sandboxes = &job.host.sandboxes;
        let drive = match origin {
            Origin::Commit(..) => (context::blank(&job.host.catalog)?, false),
            Origin::Directory(spool) => (spool.file.clone(), true),
        };
        let sandbox = sandboxes
            .open_internal(&job.caller, builder::sandbox_spec(job, options, vec![drive.clone()]).await?)
            .await?;
        match origin {
            Origin::Commit(source, remote) => fetch(job, &sandbox, source, remote, &drive.0).await?,
            Origin::Directory(_) => {
                sandbox
                    .answer("unpack the directory", as_root(["sh", "-c", UNPACK, "unpack", &sandbox.drive(0), PLACE]))
                    .await?;
            }
        }
        let (path, file) = find_definition(&sandbox, config).await?.unwrap_or_else(|| {
            job.say("There is no devcontainer.json, so the environment is `base`");
            (PLACES[1].into(), DEFAULT.into())
        });
        let within = |error: Error| error.code.with(format!("{path}: {error}"));
        let definition = mayfly_devcontainer::read(&file, name).map_err(within)?;
        let directory = path.rsplit_once('/').map_or("", |(directory, _)| directory).to_owned();
        let dockerfile = match &definition.image {
            Image::Named(image) => Dockerfile::of_image("image", image).map_err(within)?,
            Image::Built { dockerfile, args, target, .. } => {
                let file = definition.folders.within_repository("build.dockerfile", &directory, dockerfile);
                let text =
                    sandbox.read(&format!("{PLACE}/{}", file.map_err(within)?), limits::DEFINITION_BYTES).await?;
                let text = text
                    .ok_or_else(|| within(Error::invalid(format!("`build.dockerfile`: there is no {dockerfile:?}"))))?;
                Dockerfile::new(&text, args.clone(), target.clone())?
            }
        };
        job.close().await;
        Ok(Self { tar: drive.0, definition, directory, dockerfile })
    }
}
