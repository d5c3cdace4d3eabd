//! How layers of settings add up.

use std::collections::BTreeMap;

use mayfly_types::{Mib, Result, Shape, Step, UseDatabase, Visibility, limits};

use crate::layer::{HostName, Layer, Probe};
use crate::mounts::{Mount, merge_mounts};
use crate::variables::{Room, with_container_env, with_local_env};

/// What a command has if its image names none.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// `hostRequirements` can only raise it.
const LEAST: Shape = Shape { cpu: 1, memory_mb: Mib(2048), disk_mb: Mib(16_384) };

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
    /// The size that is required.
    pub shape: Shape,
    /// The size to take if the host can give it.
    pub allowed_shape: Shape,
    pub ports: Vec<u16>,
    pub mounts: Vec<Mount>,
    pub hosts: Vec<HostName>,
    pub sysctls: BTreeMap<String, String>,
    /// The features' entry points, which run in each of a prebuild's machines before any other step.
    pub entrypoints: Vec<Step>,
    /// Whether the command of the image or of the Compose service runs, after the entry points.
    pub runs_command: bool,
    /// The steps that run once, for the disk.
    pub create: Vec<Step>,
    /// Those of `create` that run again for each new version of the source.
    pub update: Vec<Step>,
    /// The steps that run before the guest is saved.
    pub start: Vec<Step>,
    /// The steps that run for each new environment.
    pub attach: Vec<Step>,
    pub ready: Option<String>,
    pub ready_seconds: Option<u64>,
    pub previews: Option<Visibility>,
    pub database: Option<UseDatabase>,
    pub warnings: Vec<String>,
}

/// Later layers override earlier ones. `env` and `user` are the image's.
pub(crate) fn merge(layers: &[Layer], mut env: BTreeMap<String, String>, user: Option<String>) -> Result<Setup> {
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
        shape: layers.iter().map(|layer| layer.least).fold(LEAST, larger),
        allowed_shape: layers.iter().flat_map(|layer| [layer.least, layer.allowed]).fold(LEAST, larger),
        ports,
        mounts: merge_mounts(layers.iter().flat_map(|layer| &layer.mounts)),
        hosts: layers.iter().flat_map(|layer| layer.hosts.clone()).collect(),
        sysctls: layers.iter().flat_map(|layer| layer.sysctls.clone()).collect(),
        entrypoints: layers.iter().filter_map(|layer| layer.entrypoint.clone()).collect(),
        runs_command: false,
        create: steps(0..3),
        update: steps(1..2),
        start: steps(3..4),
        attach: steps(4..5),
        ready: last().find_map(|layer| layer.ready.clone()),
        ready_seconds: last().find_map(|layer| layer.ready_seconds),
        previews: last().find_map(|layer| layer.previews),
        database: last().find_map(|layer| layer.database.clone()),
        warnings: layers.iter().flat_map(|layer| layer.warnings.clone()).collect(),
    })
}
