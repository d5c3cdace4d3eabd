//! Features: what is asked for, in which order they go, and the Dockerfile that installs them.

use std::collections::BTreeMap;

use mayfly_types::{Code, Error, Result, limits};
use serde_json::{Map, Value};

use crate::document::{Document, scalar};
use crate::layer::Layer;
use crate::variables::{Folders, Room};

/// The most features that a definition may have, counting those that they depend on.
const MAX_FEATURES: usize = 64;
/// Where their files are while they are installed.
const STAGING: &str = "/tmp/dev-container-features";

#[derive(Debug, Clone, PartialEq)]
pub enum Origin {
    /// A directory, from that of the devcontainer.json.
    Local(String),
    /// The URL of a .tgz.
    Tarball(String),
    Registry(String),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Request {
    pub origin: Origin,
    options: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Feature {
    pub request: Request,
    /// The directory of the build's context that has its files.
    pub directory: String,
    pub depends_on: Vec<Request>,
    installs_after: Vec<String>,
    /// Every option, as its script gets it.
    variables: BTreeMap<String, String>,
    /// These variables are part of the image, so later scripts see them.
    env: BTreeMap<String, Option<String>>,
    pub layer: Layer,
}

/// A reference less its tag or digest.
fn unversioned(reference: &str) -> String {
    let name = reference.rfind('/').map_or(0, |slash| slash + 1);
    reference[..reference[name..].find([':', '@']).map_or(reference.len(), |at| name + at)].to_ascii_lowercase()
}

impl Request {
    pub fn name(&self) -> &str {
        let (Origin::Local(name) | Origin::Tarball(name) | Origin::Registry(name)) = &self.origin;
        name
    }
}

pub(crate) fn requests(document: &mut Document, key: &str) -> Result<Vec<Request>> {
    let entries = document.take::<Map<String, Value>>(key)?.unwrap_or_default();
    limits::at_most(key, entries.len(), MAX_FEATURES, "entries")?;
    let request = |(name, value): (String, Value)| {
        let refuse = |why: &str| document.refusal(&format!("{key}.{name:.200}"), why);
        let is_plain = name.len() <= limits::RESOURCE_NAME_BYTES && name.chars().all(|c| c.is_ascii_graphic());
        let origin = match name.split_once('/').filter(|_| is_plain) {
            Some(("." | "..", _)) => Origin::Local(name.trim_end_matches('/').into()),
            Some(("https:", _)) => Origin::Tarball(name.clone()),
            Some((host, _)) if host != "http:" && host.contains(['.', ':']) => {
                Origin::Registry(name.to_ascii_lowercase())
            }
            _ => return Err(Code::Unsupported.with(refuse("expected REGISTRY/NAME, an https:// URL, or ./DIRECTORY"))),
        };
        let options = match value {
            Value::Object(options) => options.into_iter().map(|(name, value)| Some((name, scalar(&value)?))).collect(),
            Value::String(version) => Some([("version".into(), version)].into()),
            Value::Bool(true) => Some(BTreeMap::new()),
            _ => None,
        };
        Ok(Request { origin, options: options.ok_or_else(|| refuse("expected a version, or an object of options"))? })
    };
    entries.into_iter().filter(|(_, value)| *value != Value::Bool(false)).map(request).collect()
}

/// The variable that carries an option.
fn variable(option: &str) -> String {
    let name: String =
        option.chars().map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_uppercase() } else { '_' }).collect();
    match name.trim_start_matches(|c: char| c.is_ascii_digit() || c == '_') {
        rest if rest.len() == name.len() && !rest.is_empty() => name,
        rest => format!("_{rest}"),
    }
}

impl Feature {
    /// `file` is its devcontainer-feature.json.
    pub fn read(request: Request, directory: String, file: &[u8], folders: &Folders) -> Result<Self> {
        let mut document = Document::parse(file)?;
        document.expand(folders, &mut Room::default())?;
        let declared = document.take::<Map<String, Value>>("options")?.unwrap_or_default();
        for (name, value) in &request.options {
            match declared.get(name).map(|option| option["enum"].as_array()) {
                None => document.warnings.push(format!("it does not declare the option `{name:.100}`")),
                Some(Some(choices)) if !choices.iter().any(|choice| scalar(choice).as_ref() == Some(value)) => {
                    return Err(document.refusal(name, format!("expected one of {}", Value::from(choices.clone()))));
                }
                Some(_) => {}
            }
        }
        let defaults = declared.iter().filter_map(|(name, option)| Some((name.clone(), scalar(&option["default"])?)));
        let variables = defaults.chain(request.options.clone()).map(|(name, value)| (variable(&name), value)).collect();
        let depends_on = requests(&mut document, "dependsOn")?;
        let env = document.strings("containerEnv")?;
        let installs_after = document.take("installsAfter")?.unwrap_or_default();
        document.pass(&["$schema", "id", "version", "name", "description", "documentationURL", "licenseURL"]);
        document.pass(&["keywords", "legacyIds", "deprecated"]);
        let layer = Layer::of(document)?.from(&format!("feature {}", request.name()));
        Ok(Self { request, directory, depends_on, installs_after, variables, env, layer })
    }

    /// Refuses one more than there may be.
    pub fn admit(count: usize) -> Result<()> {
        limits::at_most("features", count + 1, MAX_FEATURES, "entries with their dependencies")
    }
}

/// Orders features in rounds. A round has those that wait for no other, and the ones in `first` go before the rest.
pub fn in_order(mut waiting: Vec<Feature>, first: &[String]) -> Result<Vec<Feature>> {
    let is = |feature: &Feature, name: &str| unversioned(feature.request.name()) == unversioned(name);
    let rank = |feature: &Feature| first.iter().position(|name| is(feature, name)).unwrap_or(first.len());
    let mut ordered = Vec::new();
    waiting.sort_by_key(|feature| (feature.request.name().to_owned(), feature.request.options.clone()));
    while !waiting.is_empty() {
        let is_free = |feature: &Feature| {
            let is_after =
                |other: &Feature| feature.installs_after.iter().any(|name| is(other, name)) && other != feature;
            !waiting.iter().any(|other| feature.depends_on.contains(&other.request) || is_after(other))
        };
        let Some(best) = waiting.iter().filter(|feature| is_free(feature)).map(rank).min() else {
            let names: Vec<_> = waiting.iter().map(|feature| feature.request.name()).collect();
            return Err(Error::invalid(format!("these features wait for each other: {}", names.join(", "))));
        };
        let (round, rest): (Vec<_>, _) = waiting.iter().cloned().partition(|one| is_free(one) && rank(one) == best);
        ordered.extend(round);
        waiting = rest;
    }
    Ok(ordered)
}

/// Takes the directory, then assignments.
const INSTALL: &str = r#"set -e; cd "$0"; for pair in "$@"; do export "$pair"; done
home() { grep -E "^$1:|^[^:]*:[^:]*:$1:" /etc/passwd | head -n 1 | cut -d: -f6; }
export _CONTAINER_USER_HOME="$(home "$_CONTAINER_USER")" _REMOTE_USER_HOME="$(home "$_REMOTE_USER")"
chmod +x install.sh; ./install.sh; cd /; rm -rf "${0%/*}""#;

/// The instructions that follow `FROM`. `users` are the container's and the remote one.
pub fn dockerfile(features: &[Feature], users: [Option<&str>; 2]) -> Result<String> {
    let [container, remote] = users.map(|user| user.and_then(|user| user.split(':').next()).unwrap_or("root"));
    let mut text = String::new();
    for Feature { request, directory, variables, env, .. } in features {
        for (name, value) in env.iter().filter_map(|(name, value)| Some((name, value.as_ref()?))) {
            if name.is_empty()
                || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
                || value.contains(['\n', '\r'])
            {
                return Err(Error::invalid(format!("feature {}: `containerEnv.{name}` cannot be set", request.name())));
            }
            text += &format!("ENV {name}=\"{}\"\n", value.replace('\\', r"\\").replace('"', "\\\""));
        }
        let place = format!("{STAGING}/{directory}");
        let users = [format!("_CONTAINER_USER={container}"), format!("_REMOTE_USER={remote}")];
        let assignments = variables.iter().map(|(name, value)| format!("{name}={value}")).chain(users);
        let argv: Vec<String> =
            ["/bin/sh", "-c", INSTALL, &place].map(Into::into).into_iter().chain(assignments).collect();
        // A builder would take `<<` for the start of a here-document.
        text += &format!("COPY {directory} {place}\nRUN {}\n", Value::from(argv).to_string().replace('<', r"\u003c"));
    }
    Ok(text)
}
