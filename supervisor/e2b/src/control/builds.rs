//! Template builds, which an SDK asks for in three steps: a name, the files, and then the definition.
//!
//! Until the last, a build is a draft in memory. From then on it is a build like any other.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use futures_util::StreamExt;
use mayfly_tenancy::{Caller, IdempotencyKey, Need};
use mayfly_types::{Build, BuildStatus, BuildTemplate, Code, Error, Mib, Result, Shape, limits, new_id};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::control::auth::{Who, names};
use crate::control::templates::{Tagged, without_default_tag};
use crate::state::core::Core;
use crate::state::drafts::Draft;
use crate::state::tokens::Purpose;
use crate::wire::recipe::{Base, Recipe, Step, check_hash};
use crate::wire::reply::{self, Json, Query, Reply, refuse_any, unsupported};
use crate::wire::values;
use crate::wire::values::text;

/// Longer than a build can take.
const DRAFT_LIFE: Duration = Duration::from_secs(24 * 3600);
const FILE_LIFE: Duration = Duration::from_secs(3600);
const READY_SECONDS: u64 = 600;
const LOG_PAGE: usize = 1000;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Request {
    #[serde(alias = "alias")]
    name: String,
    tags: Vec<String>,
    cpu_count: Option<u64>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<Mib>,
    min_free_disk_mb: Option<Mib>,
    max_cpu_count: Option<u64>,
    #[serde(rename = "maxMemoryMB")]
    max_memory_mb: Option<Mib>,
}

pub async fn request(who: Who, Json(request): Json<Request>) -> Reply {
    refuse_any([
        (request.max_cpu_count.is_some(), "`maxCpuCount`: a create can ask for any size"),
        (request.max_memory_mb.is_some(), "`maxMemoryMB`: a create can ask for any size"),
    ])?;
    // The filesystem takes some of the disk for itself.
    let size_mb =
        request.min_free_disk_mb.map(|Mib(free)| Mib(free.saturating_add(free / 8).max(Shape::default().disk_mb.0)));
    let id = new_id("draft");
    let Tagged { name, tag } = Tagged::parse(&request.name)?;
    let mut tags = request.tags;
    tags.extend(tag.map(Into::into));
    let cpu = request.cpu_count;
    let form = BuildTemplate {
        name: name.into(),
        tag: tags.clone(),
        cpu,
        memory_mb: request.memory_mb,
        size_mb,
        ..BuildTemplate::default()
    };
    form.validate(who.core.now())?;
    who.core.drafts.drafts.put(&who.caller.org.id, &id, Draft { form, started: Default::default() }, DRAFT_LIFE)?;
    let reply =
        json!({"templateID": name, "buildID": id, "public": false, "names": [name], "aliases": [name], "tags": tags});
    reply::json(StatusCode::ACCEPTED, reply)
}

fn file_name(template: &str, hash: &str) -> Result<String> {
    mayfly_types::check_template_name("the template", template)?;
    Ok(format!("{template}/files/{}", check_hash(hash)?))
}

/// Gives the name under which an upload waits. No other developer's upload can take its place.
fn waiting_name(caller: &Caller, file_name: &str) -> String {
    format!("{} {file_name}", caller.only_owner().unwrap_or_default())
}

/// Files may be kept only until their build starts, so they are always asked for.
pub async fn upload_link(who: Who, headers: HeaderMap) -> Reply {
    who.caller.require(Need::Manage)?;
    let name = file_name(&who.name, &who.item)?;
    let scheme = if who.core.previews.is_secure(&headers) { "https" } else { "http" };
    let host = text(&headers, "host").ok_or_else(|| Error::invalid("the request has no `Host`"))?;
    let expiry = (who.core.now() + FILE_LIFE).as_second();
    let token = who.core.tokens.issue(Purpose::Upload, &format!("{name} {expiry}"), &who.caller.key.id);
    let url = format!("{scheme}://{host}/templates/{name}?expiry={expiry}&token={token}");
    reply::json(StatusCode::CREATED, json!({"present": false, "url": url}))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Link {
    expiry: i64,
    token: String,
}

pub async fn upload(State(core): State<Arc<Core>>, mut parts: Parts, body: Body) -> Reply<StatusCode> {
    let [template, hash] = names(&mut parts).await?;
    let Link { expiry, token } = reply::query(&parts.uri)?;
    let name = file_name(&template, &hash)?;
    let token = Some(&*token).filter(|_| expiry > core.now().as_second());
    let caller = core.bearer(Purpose::Upload, &format!("{name} {expiry}"), "an unexpired `token`", token).await?;
    let spool = core.builds.uploads(&caller).spool(mayfly_body::steady_pieces(body)).await?;
    let files = &core.drafts.files;
    let org = &caller.org.id;
    let name = waiting_name(&caller, &name);
    files.remove(org, &name);
    if files.all_of(org).iter().map(|other| other.bytes).sum::<u64>() + spool.bytes > limits::BUILD_BYTES {
        let why = format!("the organization's uploads that await a build would pass {} bytes", limits::BUILD_BYTES);
        return Err(Code::QuotaExceeded.with(why).into());
    }
    files.put(org, &name, spool, FILE_LIFE)?;
    Ok(StatusCode::OK)
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Definition {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Value>,
    force: Option<bool>,
    steps: Vec<Step>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

/// `REGISTRY=USER:PASSWORD`.
fn login(image: &str, registry: &Value) -> Result<String> {
    let host =
        image.split_once('/').map(|(host, _)| host).filter(|host| host.contains(['.', ':']) || *host == "localhost");
    let field = |name: &str| {
        registry[name].as_str().ok_or_else(|| Error::invalid(format!("`fromImageRegistry` lacks `{name}`")))
    };
    let (user, password) = match field("type")? {
        "registry" => (field("username")?, field("password")?),
        "gcp" => ("_json_key", field("serviceAccountJson")?),
        other => return Err(unsupported(format!("a registry of type {other:.32?}: give a user's name and password"))),
    };
    Ok(format!("{}={user}:{password}", host.unwrap_or("docker.io")))
}

fn in_login_shell(script: Option<String>) -> Option<String> {
    let script = script.filter(|script| !script.is_empty())?;
    Some(format!("exec /bin/bash -l -c '{}'", script.replace('\'', r"'\''")))
}

impl Who {
    fn draft(&self) -> Result<Arc<Draft>> {
        let draft =
            self.core.drafts.drafts.get(&self.caller.org.id, &self.item).filter(|draft| draft.form.name == self.name);
        let why =
            "it is over a day old, or the supervisor has restarted. /v1/templates/builds lists all that were started";
        draft.ok_or_else(|| Code::NotFound.with(format!("there is no build {:?}: {why}", self.item)))
    }

    async fn build(&self, form: BuildTemplate, definition: Definition) -> Result<(String, Vec<usize>)> {
        let Definition { from_image, from_template, from_image_registry, force, steps, start_cmd, ready_cmd } =
            definition;
        let logins = from_image.iter().zip(&from_image_registry).map(|(image, registry)| login(image, registry));
        let registry_auth = logins.collect::<Result<_>>()?;
        let base = match (from_template, from_image) {
            (Some(name), _) => {
                let name = without_default_tag(&name)?;
                let template = self.core.host.templates.get(&self.caller, name).await?;
                Base::Template(name.into(), template.run_as.user)
            }
            (None, Some(image)) => Base::of_image(image),
            (None, None) => return Err(Error::invalid("give `fromImage` or `fromTemplate`")),
        };
        let recipe = Recipe::new(&base, &steps)?;
        let mut uploads = self.core.builds.uploads(&self.caller);
        let files = &self.core.drafts.files;
        let org = &self.caller.org.id;
        let hashes: std::collections::BTreeSet<_> =
            steps.iter().filter_map(|step| step.files_hash.as_deref()).collect();
        for hash in &hashes {
            let missing = || Error::invalid(format!("the files with the hash {hash} have not been uploaded"));
            let name = waiting_name(&self.caller, &file_name(&form.name, hash)?);
            uploads.add(hash, files.get(org, &name).ok_or_else(missing)?.pieces()).await?;
        }
        let form = BuildTemplate {
            dockerfile: Some(recipe.dockerfile()),
            registry_auth,
            start: in_login_shell(start_cmd),
            ready: in_login_shell(ready_cmd),
            ready_seconds: Some(READY_SECONDS),
            no_cache: Some(force == Some(true) || steps.iter().any(|step| step.force == Some(true))),
            ..form
        };
        let build = self.core.builds.build_template(&self.caller, form, uploads, IdempotencyKey::default()).await?;
        // Another build of this template may be about to start, with the same files.
        let awaits = |draft: &Arc<Draft>| draft.form.name == build.name && !draft.started.initialized();
        if self.core.drafts.drafts.all_of(org).into_iter().filter(awaits).count() <= 1 {
            for hash in hashes {
                let name = waiting_name(&self.caller, &file_name(&build.name, hash)?);
                files.remove(org, &name);
            }
        }
        Ok((build.id, recipe.steps()))
    }
}

/// A repeat starts nothing.
pub async fn start(who: Who, Json(definition): Json<Definition>) -> Reply<StatusCode> {
    let draft = who.draft()?;
    draft.started.get_or_try_init(|| who.build(draft.form.clone(), definition)).await?;
    Ok(StatusCode::ACCEPTED)
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Logs {
    logs_offset: usize,
    limit: Option<u64>,
}

pub async fn status(who: Who, Query(Logs { logs_offset, limit }): Query<Logs>) -> Reply {
    let draft = who.draft()?;
    let templates = &who.core.builds;
    let size = limits::page(limit)?.min(LOG_PAGE);
    let mut reply =
        json!({"templateID": who.name, "buildID": who.item, "status": "waiting", "logs": [], "logEntries": []});
    let Some((id, steps)) = draft.started.get() else { return reply::json(StatusCode::OK, reply) };
    let Build { status, error, line, ended_at, .. } = templates.build(&who.caller, id).await?;
    let lines: Vec<_> = templates.log(&who.caller, id, false).await?.skip(logs_offset).take(size).collect().await;
    // The log has no times of its own.
    let at = values::time(ended_at.unwrap_or_else(|| who.core.now()));
    reply["logEntries"] = lines.iter().map(|line| json!({"timestamp": at, "level": "info", "message": line})).collect();
    reply["logs"] = lines.into();
    reply["status"] = match status {
        BuildStatus::Queued | BuildStatus::Running => "building",
        BuildStatus::Done => "ready",
        BuildStatus::Failed => "error",
    }
    .into();
    if let Some(message) = error {
        reply["reason"] = json!({"message": message});
        if let Some(step) = line.and_then(|line| steps.get((line as usize).checked_sub(1)?)) {
            reply["reason"]["step"] = if *step == 0 { "base".into() } else { step.to_string() }.into();
        }
    }
    reply::json(StatusCode::OK, reply)
}
