//! The settings that a devcontainer.json, a feature and an image can each have, and how they add up.

use std::collections::BTreeMap;

use mayfly_types::{Code, Mib, Result, Shape, Step, Visibility, limits};
use serde_json::Value;

use crate::document::{Document, scalar};
use crate::variables::{Room, with_container_env, with_local_env};

/// The keys of the lifecycle commands, in the order that they run.
const STAGES: [&str; 5] =
    ["onCreateCommand", "updateContentCommand", "postCreateCommand", "postStartCommand", "postAttachCommand"];
/// What a command has if its image names none.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// `hostRequirements` can only raise it.
const LEAST: Shape = Shape { cpu: 1, memory_mb: Mib(2048), disk_mb: Mib(16_384) };

/// Which start-up files of the user's shell count.
#[derive(Debug, Clone, Copy, Default, PartialEq, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
enum Probe {
    None,
    LoginShell,
    InteractiveShell,
    #[default]
    LoginInteractiveShell,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Layer {
    pub(crate) container_env: BTreeMap<String, Option<String>>,
    remote_env: BTreeMap<String, Option<String>>,
    container_user: Option<String>,
    remote_user: Option<String>,
    probe: Option<Probe>,
    ports: Vec<u16>,
    entrypoint: Option<Step>,
    stages: [Option<Step>; 5],
    least: Option<Shape>,
    ready: Option<String>,
    ready_seconds: Option<u64>,
    previews: Option<Visibility>,
    pub warnings: Vec<String>,
}

/// The settings of all the layers together.
#[derive(Debug, Clone, PartialEq)]
pub struct Setup {
    pub env: BTreeMap<String, String>,
    /// The entries of `env` that depend on the variables of whoever starts the environment, as they were written.
    pub local_env: BTreeMap<String, String>,
    pub container_user: Option<String>,
    pub user: Option<String>,
    /// The flags with which the user's shell is asked for its variables.
    pub probe: Option<&'static str>,
    pub shape: Shape,
    pub ports: Vec<u16>,
    /// Once, for the disk.
    pub create: Vec<Step>,
    /// The steps that run at each boot.
    pub start: Vec<Step>,
    /// The steps that run for each new environment.
    pub attach: Vec<Step>,
    pub ready: Option<String>,
    pub ready_seconds: Option<u64>,
    pub previews: Option<Visibility>,
    pub warnings: Vec<String>,
}

/// A script, a program with its arguments, or an object of several that run at once.
fn stage(document: &mut Document, key: &str) -> Result<Option<Step>> {
    let forms = match document.take(key)? {
        Some(Value::Object(named)) => named.into_iter().map(|(_, form)| form).collect(),
        form => Vec::from_iter(form),
    };
    let command = |form: Value| match form {
        Value::String(script) if script.trim().is_empty() => Some(Vec::new()),
        Value::String(script) => Some(vec!["/bin/sh".into(), "-c".into(), script]),
        Value::Array(words) => words.iter().map(scalar).collect(),
        _ => None,
    };
    let commands: Option<Vec<Vec<String>>> = forms.into_iter().map(command).collect();
    let mut commands =
        commands.ok_or_else(|| document.refusal(key, "expected a string, an array, or an object of those"))?;
    commands.retain(|argv| !argv.is_empty());
    limits::at_most(key, commands.len(), 64, "commands")?;
    Ok((!commands.is_empty()).then(|| Step { name: key.into(), commands, user: None }))
}

fn ports(document: &mut Document, key: &str) -> Result<Vec<u16>> {
    let entries = match document.take(key)? {
        Some(Value::Array(entries)) => entries,
        entry => Vec::from_iter(entry),
    };
    limits::at_most(key, entries.len(), 256, "ports")?;
    let mut ports = Vec::new();
    for entry in entries {
        let text = scalar(&entry).unwrap_or_default();
        let (host, port) = text.trim_end_matches("/tcp").rsplit_once(':').unwrap_or(("localhost", &text));
        let port = port.parse().ok().filter(|port| *port != 0);
        let port = port.ok_or_else(|| document.refusal(key, format!("{entry} is not a port")))?;
        if key == "appPort" || matches!(host, "localhost" | "127.0.0.1") {
            ports.push(port);
        } else {
            document.warnings.push(format!("{entry} in `{key}` is ignored: it is on another host"));
        }
    }
    Ok(ports)
}

/// Takes a size such as `4gb`. A bare number counts bytes.
fn size(document: &mut Document, key: &str) -> Result<Mib> {
    let Some(value) = document.take::<Value>(key)? else { return Ok(Mib(0)) };
    let text = scalar(&value).unwrap_or_default().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let power = ["", "kb", "mb", "gb", "tb"].iter().position(|known| *known == unit);
    let bytes = number.trim().parse::<f64>().ok().zip(power).map(|(number, power)| number * 1024f64.powi(power as i32));
    let bytes = bytes.ok_or_else(|| document.refusal(key, format!("{value} is not a size such as \"4gb\"")))?;
    Ok(Mib((bytes / 1_048_576.0).ceil() as u64))
}

fn requirements(document: &mut Document) -> Result<Shape> {
    let mut asked = document.part("hostRequirements")?;
    match asked.take::<Value>("gpu")? {
        None | Some(Value::Bool(false)) => {}
        Some(gpu) if gpu == "optional" => {
            asked.warnings.push("`hostRequirements.gpu` is ignored: there is none".into())
        }
        Some(_) => return Err(Code::Unsupported.with("`hostRequirements.gpu` cannot be met: a sandbox has no GPU")),
    }
    let cpu = asked.take("cpus")?.unwrap_or(0);
    let shape = Shape { cpu, memory_mb: size(&mut asked, "memory")?, disk_mb: size(&mut asked, "storage")? };
    document.warnings.extend(asked.finish());
    Ok(shape)
}

impl Layer {
    /// Makes a layer of all the keys that are left in a document.
    pub(crate) fn of(mut document: Document) -> Result<Self> {
        let mut layer = Self {
            container_env: document.strings("containerEnv")?,
            remote_env: document.strings("remoteEnv")?,
            container_user: document.take("containerUser")?.filter(|user: &String| !user.is_empty()),
            remote_user: document.take("remoteUser")?.filter(|user: &String| !user.is_empty()),
            probe: document.take("userEnvProbe")?,
            ports: [ports(&mut document, "forwardPorts")?, ports(&mut document, "appPort")?].concat(),
            entrypoint: stage(&mut document, "entrypoint")?.map(|step| Step { user: Some("0".into()), ..step }),
            least: Some(requirements(&mut document)?),
            ..Self::default()
        };
        for (key, step) in STAGES.iter().zip(&mut layer.stages) {
            *step = stage(&mut document, key)?;
        }
        let mut own = document.part("customizations")?.part("mayfly")?;
        (layer.ready, layer.ready_seconds) = (own.take("ready")?, own.take("readySeconds")?);
        layer
            .ready_seconds
            .map(|seconds| limits::within("readySeconds", seconds, limits::BUILD_SECONDS))
            .transpose()?;
        layer.previews = own.take("previews")?;
        document.warnings.extend(own.finish());

        if document.take("overrideCommand")? == Some(false) {
            document
                .warnings
                .push("`overrideCommand` is ignored: start the image's command in `postStartCommand`".into());
        }
        document.ignore(&["mounts"], "the host shares nothing, so give `mayfly up` a `--volume`");
        document.ignore(&["portsAttributes", "otherPortsAttributes"], "every port has a preview URL");
        // A virtual machine has every privilege and an init, and shares no files with a local user.
        document.pass(&[
            "privileged",
            "capAdd",
            "securityOpt",
            "init",
            "updateRemoteUserUID",
            "shutdownAction",
            "waitFor",
        ]);
        document.pass(&["extensions", "settings"]);
        Ok(Self { warnings: document.finish(), ..layer })
    }

    /// Says whose its warnings and commands are.
    pub(crate) fn from(mut self, owner: &str) -> Self {
        self.warnings.iter_mut().for_each(|warning| *warning = format!("{owner}: {warning}"));
        let steps = self.stages.iter_mut().chain([&mut self.entrypoint]).flatten();
        steps.for_each(|step| step.name = format!("{} of {owner}", step.name));
        self
    }
}

/// The layers are the image's, the features' and the repository's, in that order. `env` and `user` are the image's.
pub fn merge(layers: &[Layer], mut env: BTreeMap<String, String>, user: Option<String>) -> Result<Setup> {
    let room = &mut Room::default();
    let mut lay = |of: fn(&Layer) -> &BTreeMap<String, Option<String>>| {
        let mut before = env.clone();
        before.entry("PATH".into()).or_insert(DEFAULT_PATH.into());
        for (name, value) in layers.iter().flat_map(of) {
            match value {
                Some(value) => env.insert(name.clone(), with_container_env(value, &before, room)?),
                None => env.remove(name),
            };
        }
        limits::env("containerEnv, with remoteEnv,", &env)
    };
    lay(|layer| &layer.container_env)?;
    lay(|layer| &layer.remote_env)?;
    let mut local_env = BTreeMap::new();
    for (name, value) in &mut env {
        let (default, names) = with_local_env(value, &BTreeMap::new(), room)?;
        if !names.is_empty() {
            local_env.insert(name.clone(), std::mem::replace(value, default));
        }
    }
    let steps = |stages: std::ops::Range<usize>| {
        stages.flat_map(|stage| layers.iter().filter_map(move |layer| layer.stages[stage].clone())).collect::<Vec<_>>()
    };
    let larger = |one: Shape, other: Shape| Shape {
        cpu: one.cpu.max(other.cpu),
        memory_mb: one.memory_mb.max(other.memory_mb),
        disk_mb: one.disk_mb.max(other.disk_mb),
    };
    let mut ports = Vec::new();
    for port in layers.iter().flat_map(|layer| &layer.ports) {
        if !ports.contains(port) {
            ports.push(*port);
        }
    }
    let last = || layers.iter().rev();
    let container_user = last().find_map(|layer| layer.container_user.clone()).or(user);
    let probe = match last().find_map(|layer| layer.probe).unwrap_or_default() {
        Probe::None => None,
        Probe::LoginShell => Some("-lc"),
        Probe::InteractiveShell => Some("-ic"),
        Probe::LoginInteractiveShell => Some("-lic"),
    };
    Ok(Setup {
        probe,
        env,
        local_env,
        user: last().find_map(|layer| layer.remote_user.clone()).or(container_user.clone()),
        container_user,
        shape: layers.iter().filter_map(|layer| layer.least).fold(LEAST, larger),
        ports,
        create: steps(0..3),
        start: layers.iter().filter_map(|layer| layer.entrypoint.clone()).chain(steps(3..4)).collect(),
        attach: steps(4..5),
        ready: last().find_map(|layer| layer.ready.clone()),
        ready_seconds: last().find_map(|layer| layer.ready_seconds),
        previews: last().find_map(|layer| layer.previews),
        warnings: layers.iter().flat_map(|layer| layer.warnings.clone()).collect(),
    })
}
