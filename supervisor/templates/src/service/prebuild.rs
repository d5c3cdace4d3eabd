//! Orders a prebuild: a template of one commit or one directory, with its repository in it.

use std::sync::Arc;

use mayfly_catalog::Lifetime;
use mayfly_chunks::Digest;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{Build, Code, Error, Prebuild, PrebuildDirectory, Result, Source, limits};
use serde_json::json;

use crate::db::repositories::{Repository, Secrets};
use crate::input::context::Spool;
use crate::input::git::{self, Remote};
use crate::input::options::{Cache, Options};
use crate::service::builds::{BUILDER_VERSION, DEFAULT_TIMEOUT_SECONDS, Order};
use crate::service::repositories::DEFAULT_KEEP_SECONDS;
use crate::service::templates::Templates;
use crate::work::checkout::{Checkout, Origin};
use crate::work::job::{Job, Product};
use crate::work::workspace;

struct Plan {
    origin: Origin,
    /// The name of the repository's directory.
    directory: String,
    config: Option<String>,
    options: Options,
    keep_seconds: u64,
    /// Stands for its secrets' values.
    secrets: Option<Digest>,
    is_awaited: bool,
}

/// A template's name. Its end tells apart two whose readable parts are the same.
fn template_name(readable: &str, exact: &str) -> String {
    let readable = readable.to_ascii_lowercase();
    let words: Vec<_> = readable.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let name = format!("{:.47}", [&["up"], &words[..]].concat().join("-"));
    format!("{}.{:.8}", name.trim_end_matches('-'), Digest::of(exact.as_bytes()))
}

/// Tells whether a prebuild could have this name.
pub(super) fn is_prebuild_name(name: &str) -> bool {
    let Some((readable, end)) = name.rsplit_once('.') else { return false };
    let is_digest = end.len() == 8 && end.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_digest && readable.split('-').next() == Some("up")
}

impl Templates {
    pub async fn prebuild(
        self: &Arc<Self>,
        caller: &Caller,
        request: Prebuild,
        idempotency_key: IdempotencyKey,
    ) -> Result<Build> {
        limits::filled("repository", &request.repository, limits::RESOURCE_NAME_BYTES)?;
        if let Some(reference) = &request.reference {
            limits::filled("ref", reference, 255)?;
        }
        let registered = match self.open_repository(&caller.org.id, &request.repository).await {
            Err(error) if error.code == Code::NotFound && request.repository.contains(':') => None,
            found => Some(found?),
        };
        let remote = match &registered {
            Some((repository, secrets)) => secrets.remote(&repository.shown),
            None => Remote { url: git::check_url(&request.repository)?, login: None },
        };
        let trusts_bots = registered.as_ref().is_some_and(|(repository, _)| repository.shown.trust_bots);
        let references = remote.references(&self.host).await?;
        let source = references.resolve(&remote.url, request.reference.as_deref(), trusts_bots)?;
        let source =
            Source { repository: registered.as_ref().map(|(repository, _)| repository.shown.id.clone()), ..source };
        self.prebuild_commit(caller, source, registered, Some(request), idempotency_key).await
    }

    /// Orders a prebuild of a commit. Whatever in `request` would choose the commit is ignored. A webhook has no
    /// request.
    pub(crate) async fn prebuild_commit(
        self: &Arc<Self>,
        caller: &Caller,
        source: Source,
        registered: Option<(Repository, Secrets)>,
        request: Option<Prebuild>,
        idempotency_key: IdempotencyKey,
    ) -> Result<Build> {
        let is_awaited = request.is_some();
        let Prebuild { config, rebuild, .. } = request.unwrap_or_default();
        // A stranger's could read the cache, or leave something in it for a build that has secrets.
        let mut options = Options { pull: rebuild, only_templates: Some(Vec::new()), ..Options::default() };
        let mut remote = Remote { url: source.url.clone(), login: None };
        let mut config = config;
        let mut keep_seconds = DEFAULT_KEEP_SECONDS;
        let mut secrets = None;
        let mut caller = caller.clone();
        if let Some((Repository { shown, .. }, sealed)) = registered {
            // Others will use this prebuild, so no developer may own it, or the cache that it is built with.
            caller = caller.on_behalf_of(&shown.owner);
            remote = sealed.remote(&shown);
            keep_seconds = shown.keep_seconds;
            options.network = shown.network;
            config = config.or(shown.config);
            options.only_templates = Some(shown.fork_templates).filter(|_| !source.trusted);
            if source.trusted {
                secrets = Some(sealed.fingerprint());
                options.cache = Cache::shared_if(!rebuild);
                options.secrets = sealed.variables;
                options.registry_auth = sealed.registry_auth;
            }
        }
        let directory = git::directory_name(&source.url).to_owned();
        let origin = Origin::Commit(source, remote);
        self.order(
            &caller,
            Plan { origin, directory, config, options, keep_seconds, secrets, is_awaited },
            idempotency_key,
        )
        .await
    }

    pub async fn prebuild_directory(
        self: &Arc<Self>,
        caller: &Caller,
        request: PrebuildDirectory,
        tar: Spool,
        idempotency_key: IdempotencyKey,
    ) -> Result<Build> {
        let PrebuildDirectory { name: directory, config, rebuild } = request;
        let options = Options { pull: rebuild, cache: Cache::shared_if(!rebuild), ..Options::default() };
        let origin = Origin::Directory(tar);
        let keep_seconds = DEFAULT_KEEP_SECONDS;
        self.order(
            caller,
            Plan { origin, directory, config, options, keep_seconds, secrets: None, is_awaited: true },
            idempotency_key,
        )
        .await
    }

    async fn order(self: &Arc<Self>, caller: &Caller, plan: Plan, idempotency_key: IdempotencyKey) -> Result<Build> {
        let Plan { origin, directory, config, options, keep_seconds, secrets, is_awaited } = plan;
        limits::filled("name", &directory, 255)?;
        if directory.contains('/') || matches!(&*directory, "." | "..") {
            return Err(Error::invalid(format!("{directory:?} cannot be the name of a directory")));
        }
        if let Some(path) = &config {
            limits::filled("config", path, 1024)?;
        }
        let (line, whose, content, source) = match &origin {
            Origin::Directory(tar) => (String::new(), caller.identity().to_owned(), json!(tar.digest), None),
            Origin::Commit(source @ Source { repository, url, commit, branch, pull_request, trusted }, remote) => {
                let line = branch
                    .clone()
                    .or(pull_request.map(|number| format!("pull/{number}")))
                    .unwrap_or(format!("{commit:.12}"));
                let content = json!([repository, commit, trusted, remote.login.is_some(), secrets]);
                let whose = match caller.only_owner() {
                    Some(owner) => format!("{url} {trusted} {owner}"),
                    None => format!("{url} {trusted}"),
                };
                (line, whose, content, Some(source.clone()))
            }
        };
        let identity = json!([directory, line, whose, config]).to_string();
        let has_token = matches!(&origin, Origin::Commit(_, remote) if remote.login.is_some());
        let settings = Digest::of(json!([options.network, secrets, has_token, BUILDER_VERSION]).to_string().as_bytes());
        let is_trusted = options.only_templates.is_none();
        let order = Order {
            caller: caller.clone(),
            name: template_name(&format!("{directory} {line}"), &identity),
            inputs: Digest::of(json!([identity, content, options.network, BUILDER_VERSION]).to_string().as_bytes()),
            source,
            is_forced: options.pull,
            is_awaited,
            lifetime: Lifetime { keep: Default::default(), unused_seconds: Some(keep_seconds), tags: Vec::new() },
            timeout_seconds: DEFAULT_TIMEOUT_SECONDS,
            secrets: options.masked(),
        };
        let work = move |job: Arc<Job>| async move {
            let checkout = Checkout::make(&job, &origin, &directory, config.as_deref(), &options).await?;
            let prebuild = workspace::Prebuild { job: &job, origin: &origin, checkout: &checkout, options: &options };
            let mut product: Product = workspace::build(&prebuild, settings).await?;
            if !is_trusted {
                // Its builder could have named any image, and it is not for a stranger to open its ports to all.
                product.image = None;
                product.settings.previews = None;
            }
            Ok(product)
        };
        self.submit(order, idempotency_key, work).await
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn any_branch_gives_a_valid_name(branch in "[a-zA-Zé_./ -]{0,80}") {
            prop_assert_eq!(mayfly_types::check_template_name("name", &super::template_name(&branch, &branch)), Ok(()));
            prop_assert!(super::is_prebuild_name(&super::template_name(&branch, &branch)));
        }
    }
}
