//! Sets a new guest running, with a name, random numbers and variables that are its own.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use mayfly_catalog::Environment;
use mayfly_protocol::{Identity, Request, Volume};
use mayfly_types::{Sandbox, random_bytes};
use mayfly_util::failpoint;

use crate::host::context::Host;
use crate::machine::clock::send_time;
use crate::machine::quiesce::start_processors;
use crate::machine::recipe::Beginning;
use crate::machine::running::Machine;
use crate::machine::services;
use crate::model::record::database_variable;

/// How long a guest may take over its first answer, on a host that may be starting hundreds at once.
const IDENTIFY_TIMEOUT: Duration = Duration::from_secs(120);

/// What becomes of the programs that a saved guest has.
#[derive(Clone, Copy)]
pub enum Programs {
    GoOn,
    /// They wait for the guest's next identity.
    StayStopped,
}

impl Machine {
    /// Starts the guest's processors, gives it this sandbox's identity, and readies its services.
    pub async fn start_as(
        &self,
        host: &Host,
        sandbox: &Sandbox,
        beginning: Beginning,
        mut environment: Environment,
        volumes: Vec<Volume>,
    ) -> Result<()> {
        environment.variables.extend(database_variable(sandbox));
        let env = self.set_identity(host, sandbox.id.to_string(), environment, volumes, Programs::GoOn).await?;
        services::start_all(self, &host.site, beginning, sandbox, &env).await
    }

    /// Sets the guest running under a new identity, and gives the variables that it has.
    pub async fn set_identity(
        &self,
        host: &Host,
        hostname: String,
        environment: Environment,
        volumes: Vec<Volume>,
        programs: Programs,
    ) -> Result<BTreeMap<String, String>> {
        start_processors(&self.processors, &*self.vm, &volumes).await?;
        failpoint::step("identify").await?;

        let identity = Identity {
            hostname,
            machine_id: random_bytes(),
            boot_id: random_bytes(),
            seed: random_bytes(),
            unix_nanos: 0,
            env: host.site.env_with(environment.variables),
            volumes,
        };
        let send = |unix_nanos| {
            let identity = Identity { unix_nanos, ..identity.clone() };
            let request = match programs {
                Programs::GoOn => Request::Identify(identity),
                Programs::StayStopped => Request::WarmUp(identity),
            };
            async move {
                self.ask_with_retries(&request, IDENTIFY_TIMEOUT).await?;
                anyhow::Ok(())
            }
        };
        send_time(&host.clock, send).await?;
        Ok(identity.env)
    }
}
