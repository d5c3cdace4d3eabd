//! The host's self-test: a restore, a command and a confirmed release.

use std::sync::Arc;

use anyhow::Context;
use mayfly_ledger::resource;
use mayfly_protocol::Program;
use mayfly_types::{Error, Result, Shape};

use super::{Bakes, TIMEOUT};
use crate::machine::Machine;
use crate::machine::cancel::unless_cancelled;
use crate::machine::job::Job;
use crate::machine::recipe::Recipe;

const PURPOSE: &str = "proof";

impl Bakes {
    /// Does all that a sandbox of the default shape does, whatever the quotas or drain mode say.
    pub async fn prove(self: &Arc<Self>) -> Result<()> {
        let stopping = self.tasks.stopping();
        let shape = Shape::default();
        let obtained = unless_cancelled(stopping, self.get(self.built_in.base.clone(), shape)).await?;

        let job = Job::new(PURPOSE, Recipe::new(obtained.bake.files.clone(), shape, self.accelerator), TIMEOUT);
        job.run(&self.host, stopping, |machine| unless_cancelled(stopping, run_a_command(machine))).await?;

        let open = self.host.ledger.read(resource::all_open).await?;
        let Some(row) = open.into_iter().find(|row| row.holder.starts_with(PURPOSE)) else { return Ok(()) };
        Err(Error::internal(format!("its {} survived: {}", row.resource.kind, row.error.unwrap_or_default())))
    }
}

async fn run_a_command(machine: Machine) -> Result<()> {
    let ran = tokio::time::timeout(TIMEOUT, machine.run_program(Program::Shell("true".into()))).await;
    ran.context("a command hangs")??;
    Ok(())
}
