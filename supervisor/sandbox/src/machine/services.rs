//! Starts the programs that a template has running in every sandbox: systemd, Docker Engine, the code interpreter,
//! and the mounts and services of an environment.
//!
//! Each starts when a guest boots, which is in a bake or at a cold start. A clone has it running already, but with the
//! variables and the ids of the guest that was saved. So a service may have a command that each clone runs too.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_protocol::{Command, Program, Request, tools};
use mayfly_types::{
    BOOT_PLAN_VARIABLE, DOCKER_TEMPLATE, INTERPRETER_TEMPLATE, POSTGRESQL_TEMPLATE, SYSTEMD_VARIABLE, Sandbox,
};

use crate::host::site::{Site, TRUST_VARIABLE};
use crate::machine::recipe::Beginning;
use crate::machine::running::Machine;

/// The interpreter's imports take most of a minute under emulation, and several on a loaded host.
const TIMEOUT: Duration = Duration::from_secs(600);

/// Debian's images for containers forbid packages to start their services. A unit that has failed fails no boot.
const AWAIT_SYSTEMD: &str = "rm -f /usr/sbin/policy-rc.d
until [ -S /run/systemd/private ]; do sleep 0.2; done
systemctl is-system-running --wait || systemctl is-active basic.target";

/// The file under /usr/local keeps the authorities in the bundle when `update-ca-certificates` writes that anew.
const ADD_AUTHORITIES: &str = r#"own=/usr/local/share/ca-certificates/gateway.crt
[ "$(cat $own 2>/dev/null)" != "$MAYFLY_AUTHORITIES" ] || exit 0
debian=/etc/ssl/certs/ca-certificates.crt
fedora=/etc/pki/tls/certs/ca-bundle.crt
mkdir -p /usr/local/share/ca-certificates /etc/ssl/certs
[ -e $debian ] || [ ! -f $fedora ] || cat $fedora >$debian
printf '%s\n' "$MAYFLY_AUTHORITIES" | tee $own >>$debian
[ ! -f $fedora ] || cat $own >>$fedora"#;

/// Starts and stops a scratch cluster, so that a database's start finds PostgreSQL's code in memory.
pub const REHEARSE_POSTGRESQL: [&str; 2] = ["/usr/local/bin/mayfly-postgresql", "rehearse"];

#[derive(PartialEq)]
pub struct Service {
    name: &'static str,
    /// The built-in template that has it.
    template: Option<&'static str>,
    /// Any other template has it if this variable is 1. Templates that are built on one that has it inherit that.
    pub variable: &'static str,
    user: Option<&'static str>,
    /// The command that starts it, and returns once it is ready.
    after_boot: &'static [&'static str],
    in_clone: Option<&'static [&'static str]>,
    /// Whether a bake fails without it, since the template's definition has asked for it.
    is_required: bool,
}

const SYSTEMD: Service = Service {
    name: "systemd",
    template: None,
    variable: SYSTEMD_VARIABLE,
    user: None,
    after_boot: &["/bin/sh", "-c", AWAIT_SYSTEMD],
    // The journal files its entries under the machine id and the boot id that it started with.
    in_clone: Some(&["systemctl", "restart", "--no-block", "systemd-journald.service"]),
    is_required: true,
};

const DOCKER: Service = Service {
    name: "Docker Engine",
    template: Some(DOCKER_TEMPLATE),
    variable: "MAYFLY_DOCKER",
    user: None,
    after_boot: &["/usr/local/bin/mayfly-docker"],
    in_clone: None,
    is_required: false,
};

const INTERPRETER: Service = Service {
    name: "the code interpreter",
    template: Some(INTERPRETER_TEMPLATE),
    variable: "MAYFLY_INTERPRETER",
    user: Some("user"),
    after_boot: &["/usr/local/bin/mayfly-interpreter"],
    // guest-init gives a sandbox's variables only to new commands, so this one hands its own to the server.
    in_clone: Some(&["/usr/local/bin/mayfly-interpreter"]),
    is_required: false,
};

/// This leaves nothing running, since the server can start only once it has a database's volume.
const POSTGRESQL: Service = Service {
    name: "a rehearsal of PostgreSQL",
    template: Some(POSTGRESQL_TEMPLATE),
    variable: "MAYFLY_POSTGRESQL",
    user: None,
    after_boot: &REHEARSE_POSTGRESQL,
    in_clone: None,
    is_required: false,
};

const BOOT_PLAN: Service = Service {
    name: "the environment's mounts and services",
    template: None,
    variable: BOOT_PLAN_VARIABLE,
    user: None,
    after_boot: &[tools::PROGRAM, "boot"],
    in_clone: None,
    is_required: true,
};

const TRUST: Service = Service {
    name: "the trust in the gateway",
    template: None,
    variable: TRUST_VARIABLE,
    user: None,
    after_boot: &["/bin/sh", "-c", ADD_AUTHORITIES],
    in_clone: Some(&["/bin/sh", "-c", ADD_AUTHORITIES]),
    is_required: false,
};

/// In the order of starting.
static ALL: [Service; 6] = [TRUST, SYSTEMD, DOCKER, INTERPRETER, POSTGRESQL, BOOT_PLAN];

impl Service {
    pub fn of_built_in(template: &str) -> Option<&'static Self> {
        ALL.iter().find(|service| service.template == Some(template))
    }

    /// Returns once the service is ready in a guest that has just begun in this way.
    ///
    /// `env` is added to the variables of the guest, which has none until it is given an identity.
    pub async fn start(&self, machine: &Machine, beginning: Beginning, env: &BTreeMap<String, String>) -> Result<()> {
        let outcome = match tokio::time::timeout(TIMEOUT, self.run(machine, beginning, env)).await {
            Ok(outcome) => outcome,
            Err(elapsed) => Err(elapsed).context(format!("it took over {TIMEOUT:?}")),
        };
        outcome.with_context(|| format!("cannot start {}", self.name))
    }

    async fn run(&self, machine: &Machine, beginning: Beginning, env: &BTreeMap<String, String>) -> Result<()> {
        let argv = match (beginning, self.in_clone) {
            (Beginning::Boot, _) => self.after_boot,
            (Beginning::Resume, Some(argv)) => argv,
            (Beginning::Resume, None) => return Ok(()),
        };
        if *self == SYSTEMD && beginning == Beginning::Boot {
            machine.ask(&Request::StartSystemd, TIMEOUT).await?;
        }
        let program = Program::Argv(argv.iter().map(ToString::to_string).collect());
        machine
            .run_command(Command { user: self.user.map(Into::into), env: env.clone(), ..Command::new(program) })
            .await
    }

    fn is_in(&self, sandbox: &Sandbox, env: &BTreeMap<String, String>) -> bool {
        let is_built_in = self.template == Some(&sandbox.template) && sandbox.template_digest.is_none();
        is_built_in || env.get(self.variable).is_some_and(|value| value == "1")
    }
}

/// Readies the services of a guest that has just taken its identity.
///
/// A failure is only logged, or a snapshot whose service is broken could never be opened. The exception is a
/// required service in the bake of a template.
pub(super) async fn start_all(
    machine: &Machine,
    site: &Site,
    beginning: Beginning,
    sandbox: &Sandbox,
    env: &BTreeMap<String, String>,
) -> Result<()> {
    let is_bake = sandbox.purpose.is_some() && beginning == Beginning::Boot;
    let services: Vec<_> = ALL.iter().filter(|service| service.is_in(sandbox, env)).collect();
    // A service may read the certificates and the resolver's settings only as it starts.
    if is_bake && !services.is_empty() {
        let setup = machine.run_program(Program::Argv(site.setup.clone()));
        tokio::time::timeout(TIMEOUT, setup).await.context("the guest's setup hangs")??;
    }

    for service in services {
        match service.start(machine, beginning, &BTreeMap::new()).await {
            Ok(()) => {}
            Err(error) if is_bake && service.is_required => return Err(error),
            Err(error) => tracing::warn!("{:.5000}", format!("{error:#}")),
        }
    }
    Ok(())
}
