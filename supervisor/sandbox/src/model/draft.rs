//! Works out the sandbox that a request asks for, from the request and the settings that it inherits.

use std::time::Duration;

use jiff::Timestamp;
use mayfly_catalog::{Blueprint, Contents, Environment};
use mayfly_tenancy::Caller;
use mayfly_types::{
    Code, CreateSandbox, DEFAULT_TTL_SECONDS, Mount, NetworkPolicy, OnIdle, Result, RunAs, Sandbox, SandboxId, Shape,
    Status, UseDatabase, Visibility, check_mounts, limits,
};

/// What a sandbox takes from its template, its snapshot or the source of its fork, unless its request says otherwise.
#[derive(Default)]
pub struct InheritedSettings {
    pub template: String,
    pub shape: Shape,
    pub network: NetworkPolicy,
    /// The volumes of which the sandbox gets a copy of its own.
    pub copies: Vec<Mount>,
    pub environment: Environment,
    pub run_as: RunAs,
    pub template_digest: Option<String>,
    pub previews: Option<Visibility>,
}

impl InheritedSettings {
    pub fn of_built_in(name: &str) -> Self {
        Self { template: name.into(), shape: Shape::of_built_in(name), ..Self::default() }
    }

    /// Gives the settings of an organization's template. A prebuild has a disk already, so another size is refused.
    pub fn of_template(blueprint: &Blueprint, request: &CreateSandbox) -> Result<Self> {
        let settings = blueprint.settings.clone();
        if blueprint.disk.is_some()
            && let Some(asked) = request.disk_mb
            && asked != settings.shape.disk_mb
        {
            let why = format!("`disk_mb` is {}, but the prebuild's is {}", asked.0, settings.shape.disk_mb.0);
            return Err(Code::ImpossibleSize.with(format!("{why}: set `hostRequirements.storage`")));
        }

        Ok(Self {
            template: blueprint.name.clone(),
            shape: settings.shape,
            environment: Environment { variables: settings.env, ..Environment::default() },
            run_as: settings.run_as,
            template_digest: Some(format!("sha256:{}", blueprint.digest())),
            previews: settings.previews,
            ..Self::default()
        })
    }

    pub fn of_snapshot(contents: &Contents, environment: Environment) -> Self {
        Self {
            template: contents.template.clone(),
            shape: contents.shape,
            network: contents.network.clone(),
            copies: contents.mounts(),
            environment,
            run_as: contents.run_as.clone(),
            ..Self::default()
        }
    }

    /// Gives the settings of a fork of `source`. Only a leased sandbox passes on who may open its previews.
    pub fn of_fork(source: &Sandbox, environment: Environment) -> Self {
        Self {
            template: source.template.clone(),
            shape: source.shape,
            network: source.network.clone(),
            copies: source.volumes.iter().map(|mount| Mount { copy: true, ..mount.clone() }).collect(),
            environment,
            run_as: source.run_as.clone(),
            previews: source.lease.is_some().then_some(source.previews),
            ..Self::default()
        }
    }
}

/// Refuses a size that differs from a snapshot's. A `cold` boot may change the processors and the memory.
pub fn check_snapshot_shape(asked: Shape, saved: Shape, cold: bool) -> Result<()> {
    let require_equal = |field: &str, asked: u64, saved: u64| {
        if asked != saved {
            return Err(Code::ImpossibleSize.with(format!("`{field}` is {asked}, but the snapshot's is {saved}")));
        }
        Ok(())
    };
    if !cold {
        require_equal("cpu", asked.cpu, saved.cpu)?;
        require_equal("memory_mb", asked.memory_mb.0, saved.memory_mb.0)?;
    }
    require_equal("disk_mb", asked.disk_mb.0, saved.disk_mb.0)
}

/// What a sandbox takes from its caller's key and organization if nothing else sets it.
pub struct CallerDefaults {
    pub owner: String,
    pub keep_hibernated_seconds: Option<u64>,
    pub previews: Visibility,
}

impl CallerDefaults {
    pub fn of(caller: &Caller) -> Self {
        Self {
            owner: caller.name(),
            keep_hibernated_seconds: caller.org.retention.hibernated_seconds,
            previews: caller.org.previews,
        }
    }
}

/// A sandbox that has an id and all its settings, but is not on record yet.
pub struct Draft {
    pub sandbox: Sandbox,
    pub environment: Environment,
    /// The database that it is yet to be given.
    pub database: Option<UseDatabase>,
}

impl Draft {
    /// Drafts the sandbox that a valid request asks for.
    pub fn new(
        request: CreateSandbox,
        inherited: InheritedSettings,
        defaults: CallerDefaults,
        now: Timestamp,
    ) -> Result<Self> {
        let shape = request.shape(inherited.shape);
        let persistent = request.on_idle()? == OnIdle::Hibernate;

        limits::at_most("volumes", request.volumes.len(), limits::VOLUMES_PER_SANDBOX, "entries")?;
        let mut volumes = inherited.copies;
        for volume in &request.volumes {
            volumes.push(volume.mount()?);
        }
        check_mounts(&volumes)?;

        let mut environment = inherited.environment;
        let inherits_variables = !environment.variables.is_empty();
        environment.secrets.extend(request.secret_env.values().cloned());
        environment.variables.extend(request.env);
        environment.variables.extend(request.secret_env);
        if inherits_variables {
            limits::env("env, with what it inherits,", &environment.variables)?;
        }

        let sandbox = Sandbox {
            id: SandboxId::generate(),
            name: request.name,
            template: inherited.template,
            shape,
            status: Status::Creating,
            created_at: now,
            metadata: request.metadata,
            boot_ms: None,
            boot_mode: None,
            ttl_seconds: request.ttl_seconds.unwrap_or(DEFAULT_TTL_SECONDS),
            expires_at: request.max_lifetime_seconds.map(|seconds| now + Duration::from_secs(seconds)),
            heartbeat_seconds: request.heartbeat_seconds,
            network: request.network.unwrap_or(inherited.network),
            persistent,
            owner: request.owner.unwrap_or(defaults.owner),
            keep_hibernated_seconds: defaults.keep_hibernated_seconds,
            volumes,
            previews: request.previews.or(inherited.previews).unwrap_or(defaults.previews),
            from_snapshot: request.from_snapshot,
            forked_from: None,
            tree_id: None,
            template_digest: inherited.template_digest,
            run_as: inherited.run_as,
            source: None,
            purpose: None,
            connections: request.connections,
            max_connection_calls: request.max_connection_calls,
            preview_host: request.preview_host,
            models: request.models,
            max_cost_micros: request.max_cost_micros,
            in_memory: false,
            lease: None,
            wakes_cold: false,
            stall: None,
            database: None,
            host: None,
            host_labels: request.host_labels,
            survives_host_loss: None,
        };
        Ok(Self { sandbox, environment, database: request.database })
    }
}

#[cfg(test)]
mod tests {
    use mayfly_types::{Lease, Mib};
    use serde_json::{Value, json};

    use super::*;
    use crate::model::examples::{self, at};

    fn draft(request: Value, inherited: InheritedSettings) -> Result<Draft> {
        Draft::new(serde_json::from_value(request).unwrap(), inherited, examples::defaults(), at(100))
    }

    fn inherited() -> InheritedSettings {
        let variables = [("KEPT".into(), "old".into()), ("REPLACED".into(), "old".into())].into();
        InheritedSettings {
            shape: Shape { cpu: 2, memory_mb: Mib(1024), disk_mb: Mib(2048) },
            environment: Environment { variables, secrets: ["earlier".into()].into() },
            previews: Some(Visibility::Public),
            ..InheritedSettings::of_built_in("base")
        }
    }

    #[test]
    fn an_empty_request_takes_what_it_inherits_and_then_the_callers_defaults() {
        let sandbox = draft(json!({}), inherited()).unwrap().sandbox;

        assert_eq!(sandbox.shape, inherited().shape);
        assert_eq!(sandbox.previews, Visibility::Public);
        assert_eq!(sandbox.owner, "ada");
        assert_eq!(sandbox.keep_hibernated_seconds, Some(60));
        assert_eq!(sandbox.ttl_seconds, DEFAULT_TTL_SECONDS);
        assert_eq!(sandbox.status, Status::Creating);
    }

    #[test]
    fn a_request_overrides_what_it_inherits() {
        let request = json!({
            "cpu": 1, "previews": "private", "owner": "bob", "on_idle": "hibernate", "max_lifetime_seconds": 50,
            "env": {"REPLACED": "new"}, "secret_env": {"TOKEN": "hush"},
        });
        let Draft { sandbox, environment, .. } = draft(request, inherited()).unwrap();

        assert_eq!(sandbox.shape, Shape { cpu: 1, ..inherited().shape });
        assert_eq!(sandbox.previews, Visibility::Private);
        assert_eq!(sandbox.owner, "bob");
        assert_eq!(sandbox.expires_at, Some(at(150)));
        assert!(sandbox.persistent);
        assert_eq!(json!(environment.variables), json!({"KEPT": "old", "REPLACED": "new", "TOKEN": "hush"}));
        assert_eq!(json!(environment.secrets), json!(["earlier", "hush"]));
    }

    #[test]
    fn a_volume_cannot_be_mounted_over_an_inherited_copy() {
        let inherited = InheritedSettings { copies: vec![examples::mount("data")], ..inherited() };
        let refused = draft(json!({"volumes": [{"name": "other", "path": "/mnt/data"}]}), inherited);

        assert_eq!(refused.err().unwrap().code, Code::InvalidRequest);
    }

    #[test]
    fn a_fork_copies_every_volume_and_inherits_previews_only_on_a_lease() {
        let volumes = vec![examples::mount("data")];
        let mut source = Sandbox { volumes, previews: Visibility::Public, ..examples::sandbox() };
        let unleased = InheritedSettings::of_fork(&source, Environment::default());
        assert!(unleased.copies[0].copy);
        assert_eq!(unleased.previews, None);

        source.lease = Some(Lease { wakes_on_use: true, keeps_memory: true });
        assert_eq!(InheritedSettings::of_fork(&source, Environment::default()).previews, Some(Visibility::Public));
    }

    #[test]
    fn only_a_cold_boot_may_resize_a_snapshot_and_never_its_disk() {
        let saved = Shape::default();
        let more_memory = Shape { memory_mb: Mib(1024), ..saved };
        let more_disk = Shape { disk_mb: Mib(8192), ..saved };

        assert_eq!(check_snapshot_shape(more_memory, saved, true), Ok(()));
        let refusal = check_snapshot_shape(more_memory, saved, false).unwrap_err();
        assert_eq!(refusal, Code::ImpossibleSize.with("`memory_mb` is 1024, but the snapshot's is 512"));
        assert_eq!(check_snapshot_shape(more_disk, saved, true).unwrap_err().code, Code::ImpossibleSize);
    }
}
