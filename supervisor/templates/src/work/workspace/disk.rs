//! Makes a prebuild's disk: from nothing, or from that of an earlier version.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;

use mayfly_catalog::{Blueprint, Settings, WarmUp, Workspace};
use mayfly_chunks::Digest;
use mayfly_devcontainer::{HostName, MountKind, Setup};
use mayfly_protocol::tools::{self, BOOT_PLAN, SSH_SETTINGS};
use mayfly_sandbox::{InternalSandboxSpec, as_root};
use mayfly_types::{
    ANY_SANDBOX_DATABASE_URL, BOOT_PLAN_VARIABLE, CONTAINERS_TEMPLATE, DATABASE_VARIABLE, Error, Exec, Result, RunAs,
    Step, limits,
};
use mayfly_util::run_blocking;
use serde_json::json;

use super::boot_plan;
use super::machine::{Machine, Prebuild, START_SECONDS};
use super::root::Root;
use crate::input::options::DEFAULT_READY_SECONDS;
use crate::work::builder::ImageConfig;
use crate::work::engine::{self, BUNDLES};
use crate::work::job::Product;
use crate::work::probe;

/// Takes the drive that has the root of `containers`, the directory of bundles, and the bundle to copy from there.
const COPY_BUNDLE: &str = r#"set -e
mkdir -p /run/bundles "$2"
mount -t erofs -o ro "$1" /run/bundles
cp -a "/run/bundles$2/$3" "/run/bundles$2/licenses" "$2"
umount /run/bundles"#;

/// Takes the program to link to, if the image has no git-lfs of its own.
const ENABLE_LFS: &str = r#"set -e
[ ! -e "$1" ] || { mkdir -p /usr/local/bin; ln -sf "$1" /usr/local/bin; }
! command -v git >/dev/null || git lfs install --system --skip-repo"#;

/// Takes the user, the lines for /etc/hosts, and the directories that the user is to have if they are absent.
const PREPARE: &str = r#"set -e
user=$1
printf %s "$2" >>/etc/hosts
shift 2
for directory in "$@"; do [ -e "$directory" ] || { mkdir -p "$directory" && chown "$user" "$directory"; }; done"#;

/// Prints the name of a user, and then the path of an SFTP server if the image has both that and sshd.
const FIND_SSH: &str = r#"[ -x /usr/sbin/sshd ] || exit 0
id -un "${1%%:*}" 2>/dev/null || echo
for server in /usr/lib/openssh/sftp-server /usr/libexec/openssh/sftp-server /usr/lib/ssh/sftp-server; do
  [ ! -x $server ] || exec echo $server
done"#;

const SSH_SESSION_PATH: &str = "/var/lib/mayfly/ssh-session";
/// Does what sshd would, but in the workspace. The variables `workspace` and `sftp` are set before it.
const SSH_SESSION: &str = r#"cd "$workspace"
command=$SSH_ORIGINAL_COMMAND
unset SSH_ORIGINAL_COMMAND
case $command in
  "") exec "$SHELL" -l ;;
  internal-sftp*) exec "$sftp" ;;
  *) exec "$SHELL" -c "$command" ;;
esac
"#;

/// Takes the directory and a command, and leaves that running. No prebuild waits for it, since it is rarely to end.
const IN_BACKGROUND: &str = r#"cd "$0" && { "$@" </dev/null >/tmp/mayfly-command.log 2>&1 & }"#;

async fn open<'a>(
    prebuild: &'a Prebuild<'a>,
    root: Digest,
    disk: Option<Digest>,
    settings: &Settings,
) -> Result<Machine<'a>> {
    let job = prebuild.job;
    let sandboxes = &job.host.sandboxes;
    let containers = sandboxes.parent(&job.caller.org.id, CONTAINERS_TEMPLATE).await?;
    let bundles = File::open(&sandboxes.root(job.hold(), containers.root).await?.image.path)?;
    let hold = job.hold().clone();
    let disk = run_blocking(move || disk.map(|digest| hold.image(digest)).transpose()).await?;
    // The boot plan is carried out once the source is in place.
    let mut env = settings.env.clone();
    env.remove(BOOT_PLAN_VARIABLE);
    let spec = InternalSandboxSpec {
        purpose: job.id.clone(),
        template: job.name.clone(),
        root: sandboxes.root(job.hold(), root).await?,
        disk,
        shape: settings.shape,
        network: prebuild.options.network.clone(),
        env,
        run_as: settings.run_as.clone(),
        volume: None,
        drives: vec![(prebuild.checkout.tar.clone(), true), (Arc::new(bundles), true)],
    };
    Ok(Machine { prebuild, sandbox: job.open(spec).await? })
}

/// Gives the step that starts the command of the Compose service or of the image, if one is to run.
fn command_step(prebuild: &Prebuild<'_>, image: &Settings, setup: &Setup) -> Result<Option<Step>> {
    let mut config = ImageConfig::of(image)?;
    let service = prebuild.checkout.definition.service_command.clone().unwrap_or_default();
    if service.entrypoint.is_some() {
        config.entrypoint = service.entrypoint;
        config.cmd = None;
    }
    config.cmd = service.command.or(config.cmd);
    if !setup.runs_command || config.command().is_empty() {
        return Ok(None);
    }
    let directory = service.working_dir.or(image.run_as.workdir.clone()).unwrap_or("/".into());
    let mut argv = vec!["/bin/sh".into(), "-c".into(), IN_BACKGROUND.into(), directory];
    argv.extend(config.command());
    let user = setup.container_user.clone().or(Some("0".into()));
    Ok(Some(Step { name: "the container's command".into(), commands: vec![argv], user }))
}

impl Machine<'_> {
    async fn copy_bundle(&self, name: &str) -> Result<()> {
        self.script(&format!("add {name} to the image"), COPY_BUNDLE, &[&self.sandbox.drive(1), BUNDLES, name]).await?;
        Ok(())
    }

    /// Adds the definition's host names and directories, and Git LFS if the repository uses it.
    async fn prepare(&self, setup: &Setup) -> Result<()> {
        let checkout = self.prebuild.checkout;
        let hosts: String =
            setup.hosts.iter().map(|HostName { name, address }| format!("{address}\t{name}\n")).collect();
        let mut arguments = vec![setup.user.as_deref().unwrap_or("0"), &hosts, &checkout.definition.folders.working];
        let volumes = setup.mounts.iter().filter(|mount| matches!(mount.kind, MountKind::Volume { .. }));
        arguments.extend(volumes.map(|mount| mount.target.as_str()));
        arguments
            .extend(checkout.definition.service_command.iter().filter_map(|service| service.working_dir.as_deref()));
        self.script("prepare the image, which needs sh", PREPARE, &arguments).await?;

        if checkout.uses_lfs {
            if self.script("look for git-lfs", "command -v git-lfs || true", &[]).await?.is_empty() {
                self.copy_bundle("git-lfs").await?;
            }
            self.script("set up Git LFS", ENABLE_LFS, &[&format!("{BUNDLES}/git-lfs/bin/git-lfs")]).await?;
        }
        Ok(())
    }

    /// Has the SSH sessions of the environment's user begin in its workspace.
    async fn prepare_ssh(&self, RunAs { user, workdir }: &RunAs) -> Result<()> {
        let found = self.script("look for an SSH server", FIND_SSH, &[user.as_deref().unwrap_or("0")]).await?;
        let (name, sftp) = match found.lines().collect::<Vec<_>>()[..] {
            [name, sftp] if !name.is_empty() => (name, sftp),
            [] => {
                let why = "the image has no OpenSSH server and none could be installed, so `mayfly ssh` will not work";
                self.prebuild.job.warn(why);
                return Ok(());
            }
            _ => {
                self.prebuild
                    .job
                    .warn("SSH sessions begin in the home directory: the image lacks sftp-server or the user");
                return Ok(());
            }
        };
        let workspace = shlex::try_quote(workdir.as_deref().unwrap_or(".")).map_err(Error::invalid)?;
        let session = format!("#!/bin/sh\nworkspace={workspace} sftp={sftp}\n{SSH_SESSION}");
        self.sandbox.write_with_mode(SSH_SESSION_PATH, "755", session).await?;
        let settings = format!("Match User \"{name}\"\n  ForceCommand exec {SSH_SESSION_PATH}\n");
        self.sandbox.write_with_mode(SSH_SETTINGS, "644", settings).await
    }

    /// Makes the mounts, starts the services, and writes the plan that does so at each boot. Tells whether there is one.
    async fn create_boot_plan(&self, setup: &Setup) -> Result<bool> {
        let services = self.prebuild.checkout.definition.services.as_ref();
        let mut plan = boot_plan::before_services(setup, services);
        if plan.is_empty() {
            return Ok(false);
        }
        if boot_plan::needs_engine(setup, services) {
            self.prebuild.job.say("Adding Docker Engine");
            self.copy_bundle("engine").await?;
            self.sandbox.set_up_for_site().await?;
        }
        self.perform("make the environment's mounts", &plan).await?;
        if let Some(services) = services {
            plan.extend(self.create_services(services).await?);
        }
        self.sandbox.write(BOOT_PLAN, json!(plan).to_string()).await?;
        Ok(true)
    }

    /// Gives the variables that the user's shell adds. The definition's own have the last word, but for PATH.
    async fn probe(&self, setup: &Setup) -> BTreeMap<String, String> {
        let Some(flags) = setup.probe else { return BTreeMap::new() };
        let mut probed = probe::variables(&self.sandbox, flags).await.unwrap_or_else(|error| {
            self.prebuild.job.warn(&format!("`userEnvProbe` is ignored: {error}"));
            BTreeMap::new()
        });
        probed.retain(|name, _| name == "PATH" || !setup.env.contains_key(name));
        probed
    }
}

/// Makes the disk from nothing, with all the creation commands.
pub async fn create(prebuild: &Prebuild<'_>, Root { product, setup }: Root) -> Result<Product> {
    let Prebuild { job, checkout, options, .. } = *prebuild;
    let definition = &checkout.definition;
    for warning in &setup.warnings {
        job.warn(warning);
    }
    let has_late_values = !(options.secrets.is_empty() && setup.local_env.is_empty());
    if has_late_values && !setup.start.is_empty() {
        job.warn(
            "`postStartCommand` gets no secret and no `${localEnv:…}`: what needs one belongs in `postAttachCommand`",
        );
    }
    let mut boot = setup.entrypoints.clone();
    boot.extend(command_step(prebuild, &product.settings, &setup)?);
    let mut settings = settings_of(prebuild, &setup, &boot);

    let machine = open(prebuild, product.root, None, &settings).await?;
    machine.install_source(setup.user.as_deref()).await?;
    machine.prepare(&setup).await?;
    machine.prepare_ssh(&settings.run_as).await?;
    if machine.create_boot_plan(&setup).await? {
        settings.env.insert(BOOT_PLAN_VARIABLE.into(), "1".into());
    }
    machine.start(&boot).await?;

    let probed = machine.probe(&setup).await;
    settings.env.extend(probed.clone());
    limits::env("the environment, with the shell's variables,", &settings.env)?;
    machine.run_with_secrets(&setup.create, Exec { env: probed, ..Exec::default() }).await?;
    if definition.services.is_some() {
        machine.stop_services().await?;
    }
    Ok(Product { disk: Some(machine.save_disk().await?), settings, ..product })
}

fn settings_of(prebuild: &Prebuild<'_>, setup: &Setup, boot: &[Step]) -> Settings {
    let definition = &prebuild.checkout.definition;
    let mut setup = setup.clone();
    if setup.database.is_some() {
        setup.env.insert(DATABASE_VARIABLE.into(), ANY_SANDBOX_DATABASE_URL.into());
    }
    let warm_up = WarmUp {
        network: prebuild.options.network.clone(),
        steps: [boot, &setup.start].concat(),
        step_seconds: START_SECONDS,
        ready: setup.ready,
        ready_seconds: setup.ready_seconds.unwrap_or(DEFAULT_READY_SECONDS),
        ports: setup.ports,
    };
    let workspace = Workspace {
        attach: setup.attach,
        local_env: setup.local_env,
        checkout: definition.folders.checkout.clone(),
        boot: boot.into(),
        update: setup.update,
        database: setup.database,
        service_ports: definition.services.iter().flat_map(|services| services.ports.clone()).collect(),
        ..Workspace::default()
    };
    Settings {
        shape: setup.shape,
        env: setup.env,
        run_as: RunAs { user: setup.user, workdir: Some(definition.folders.working.clone()) },
        previews: setup.previews,
        warm_up,
        workspace: Some(workspace),
        ..Settings::default()
    }
}

/// Makes the disk from that of an earlier version with the same definition. Only `updateContentCommand` runs again.
pub async fn update(prebuild: &Prebuild<'_>, earlier: Blueprint) -> Result<Product> {
    let Blueprint { image, root, disk, settings, warnings, .. } = earlier;
    prebuild.job.say("Only the source has changed, so the image and the creation commands are not repeated");
    for warning in &warnings {
        prebuild.job.warn(warning);
    }
    let machine = open(prebuild, root, disk, &settings).await?;
    machine.install_source(settings.run_as.user.as_deref()).await?;

    let workspace = settings.workspace.clone().unwrap_or_default();
    let services = prebuild.checkout.definition.services.as_ref();
    let builds_services = services.is_some_and(|services| services.has_builds);
    if builds_services || !workspace.update.is_empty() {
        if settings.env.contains_key(BOOT_PLAN_VARIABLE) {
            machine.run_logged("start the mounts and services", as_root([tools::PROGRAM, "boot"])).await?;
        }
        if builds_services {
            engine::log_in(&machine.sandbox, &prebuild.options.registry_auth).await?;
            machine.start_services().await?;
        }
        machine.start(&workspace.boot).await?;
        machine.run_with_secrets(&workspace.update, Exec::default()).await?;
        if services.is_some() {
            machine.stop_services().await?;
        }
    }
    Ok(Product { image, root, disk: Some(machine.save_disk().await?), settings })
}
