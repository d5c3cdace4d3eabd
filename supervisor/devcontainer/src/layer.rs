//! The settings that a devcontainer.json, a feature and an image can each have.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use mayfly_types::{Code, Error, Mib, Result, Shape, Step, UseDatabase, Visibility, limits, name_or_object};
use serde_json::Value;

use crate::document::{Document, scalar};
use crate::mounts::{MAX_MOUNTS, Mount, WrittenMount};
use crate::variables::Folders;

/// The keys of the lifecycle commands, in the order that they run.
const STAGES: [&str; 5] =
    ["onCreateCommand", "updateContentCommand", "postCreateCommand", "postStartCommand", "postAttachCommand"];
const MAX_WATCHED: usize = 256;

/// Which start-up files of the user's shell count.
#[derive(Debug, Clone, Copy, Default, PartialEq, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Probe {
    None,
    LoginShell,
    InteractiveShell,
    #[default]
    LoginInteractiveShell,
}

/// A line of /etc/hosts.
#[derive(Debug, Clone, PartialEq)]
pub struct HostName {
    pub name: String,
    pub address: IpAddr,
}

/// An entry of `forwardPorts` such as `db:5432`.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct ServicePort {
    pub service: String,
    pub port: u16,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Layer {
    pub(crate) container_env: BTreeMap<String, Option<String>>,
    pub(crate) remote_env: BTreeMap<String, Option<String>>,
    pub(crate) container_user: Option<String>,
    pub(crate) remote_user: Option<String>,
    pub(crate) probe: Option<Probe>,
    pub(crate) ports: Vec<u16>,
    pub(crate) service_ports: Vec<ServicePort>,
    pub(crate) mounts: Vec<Mount>,
    pub(crate) hosts: Vec<HostName>,
    pub(crate) sysctls: BTreeMap<String, String>,
    pub(crate) entrypoint: Option<Step>,
    pub(crate) overrides_command: Option<bool>,
    pub(crate) stages: [Option<Step>; 5],
    pub(crate) least: Shape,
    /// The limits of `runArgs`, which allow a larger size and do not require it.
    pub(crate) allowed: Shape,
    pub(crate) ready: Option<String>,
    pub(crate) ready_seconds: Option<u64>,
    pub(crate) previews: Option<Visibility>,
    pub(crate) database: Option<UseDatabase>,
    /// The patterns of further files whose change repeats the creation commands.
    pub watched: Vec<String>,
    pub warnings: Vec<String>,
}

impl HostName {
    /// Reads `NAME=ADDRESS` or `NAME:ADDRESS`. The sandbox stands in for the machine that Docker calls `host-gateway`.
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let (name, address) = text.split_once(['=', ':']).unwrap_or_default();
        let is_plain = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        let address = match address {
            "host-gateway" => Ok(Ipv4Addr::LOCALHOST.into()),
            address => address.trim_matches(['[', ']']).parse(),
        };
        match address {
            Ok(address) if is_plain => Ok(Self { name: name.into(), address }),
            _ => Err(Error::invalid(format!("{:?} is not a host's NAME:ADDRESS", format!("{text:.200}")))),
        }
    }
}

/// Takes a script, a program with its arguments, or an object of several that run at once.
pub(crate) fn stage(document: &mut Document, key: &str) -> Result<Option<Step>> {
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

fn add_ports(layer: &mut Layer, document: &mut Document, key: &str) -> Result<()> {
    let entries = match document.take(key)? {
        Some(Value::Array(entries)) => entries,
        entry => Vec::from_iter(entry),
    };
    limits::at_most(key, entries.len(), 256, "ports")?;
    for entry in entries {
        let text = scalar(&entry).unwrap_or_default();
        let (host, port) = text.trim_end_matches("/tcp").rsplit_once(':').unwrap_or(("localhost", &text));
        let port = port.parse().ok().filter(|port| *port != 0);
        let port = port.ok_or_else(|| document.refusal(key, format!("{entry} is not a port")))?;
        if key == "appPort" || matches!(host, "localhost" | "127.0.0.1") {
            layer.ports.push(port);
        } else {
            layer.service_ports.push(ServicePort { service: host.into(), port });
        }
    }
    Ok(())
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
    pub(crate) fn of(mut document: Document, folders: &Folders) -> Result<Self> {
        let mut layer = Self {
            container_env: document.strings("containerEnv")?,
            remote_env: document.strings("remoteEnv")?,
            container_user: document.take("containerUser")?.filter(|user: &String| !user.is_empty()),
            remote_user: document.take("remoteUser")?.filter(|user: &String| !user.is_empty()),
            probe: document.take("userEnvProbe")?,
            overrides_command: document.take("overrideCommand")?,
            entrypoint: stage(&mut document, "entrypoint")?.map(|step| Step { user: Some("0".into()), ..step }),
            least: requirements(&mut document)?,
            ..Self::default()
        };
        add_ports(&mut layer, &mut document, "forwardPorts")?;
        add_ports(&mut layer, &mut document, "appPort")?;
        for mount in document.take::<Vec<Value>>("mounts")?.unwrap_or_default() {
            let added = WrittenMount::of(&mount).and_then(|mount| layer.add_mount(mount, folders));
            added.map_err(|error| document.refusal("mounts", error))?;
        }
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
        if let Some(written) = own.take("database")? {
            let database: UseDatabase =
                name_or_object(written).map_err(|error: serde_json::Error| own.refusal("database", error))?;
            database.validate()?;
            layer.database = Some(database);
        }
        layer.watched = own.take("watch")?.unwrap_or_default();
        limits::at_most("watch", layer.watched.len(), MAX_WATCHED, "patterns")?;
        document.warnings.extend(own.finish());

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
        layer.warnings.extend(document.finish());
        Ok(layer)
    }

    pub(crate) fn add_mount(&mut self, mount: WrittenMount, folders: &Folders) -> Result<()> {
        self.mounts.extend(mount.resolve(folders, &mut self.warnings)?);
        limits::at_most("mounts", self.mounts.len(), MAX_MOUNTS, "entries")
    }

    /// Gives the steps of `onCreateCommand`, `updateContentCommand` and `postCreateCommand`.
    pub fn creation_steps(&self) -> impl Iterator<Item = &Step> {
        self.stages[..3].iter().flatten()
    }

    /// Says whose its warnings and commands are.
    pub(crate) fn from(mut self, owner: &str) -> Self {
        self.warnings.iter_mut().for_each(|warning| *warning = format!("{owner}: {warning}"));
        let steps = self.stages.iter_mut().chain([&mut self.entrypoint]).flatten();
        steps.for_each(|step| step.name = format!("{} of {owner}", step.name));
        self
    }
}
