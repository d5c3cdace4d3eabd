//! Has a spare do what every sandbox does, so that those pages are mapped, and under emulation that code is translated.

use std::time::Duration;

use anyhow::Result;
use mayfly_catalog::Environment;
use mayfly_protocol::{Command, Program, Request, Volume, tools};
use mayfly_types::POSTGRESQL_TEMPLATE;

use crate::host::context::Host;
use crate::machine::identity::Programs;
use crate::machine::services::REHEARSE_POSTGRESQL;
use crate::machine::{Machine, meter};
use crate::pool::pattern::{Pattern, Source};

const HOSTNAME: &str = "spare";
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

/// Tells whether a guest knows the calls of a warm-up. That of the first release does not.
async fn can_warm_up(machine: &Machine) -> Result<bool> {
    machine.processors.resume().await?;
    match machine.ask_with_retries(&Request::Unmount { paths: Vec::new() }, CALL_TIMEOUT).await {
        Err(error) if matches!(error.downcast_ref(), Some(mayfly_protocol::Error::Refused(_))) => Ok(false),
        answer => answer.map(|_| true),
    }
}

/// Warms a new spare up, and leaves it stopped. An organization's programs, even its image's shell, do not run.
pub async fn run(host: &Host, machine: &Machine, pattern: &Pattern) -> Result<()> {
    let mut volumes = Vec::new();
    let mut programs = Programs::GoOn;
    let mut program = Program::Shell("echo ready".into());
    if let Source::Own(saved) = &pattern.source {
        // Only a guest that has flushed has stopped its programs.
        if !saved.contents.synced || !can_warm_up(machine).await? {
            return machine.processors.park().await;
        }
        volumes.extend(
            saved.contents.volumes.iter().map(|volume| routine(volume.mount.path.clone(), volume.mount.read_only)),
        );
        programs = Programs::StayStopped;
        program = Program::Argv(vec![tools::PROGRAM.into(), "ready".into()]);
    }
    let paths: Vec<_> = (0..pattern.slots.read_only.len()).map(|index| format!("/run/mayfly/spare{index}")).collect();
    for (path, read_only) in paths.iter().zip(&pattern.slots.read_only) {
        volumes.push(routine(path.clone(), *read_only));
    }

    // A sandbox comes after an earlier identity and an earlier command, as only the second round does.
    for is_first in [true, false] {
        machine.set_identity(host, HOSTNAME.into(), Environment::default(), volumes.clone(), programs).await?;
        machine.run_command(Command { hold: true, ..Command::new(program.clone()) }).await?;
        if is_first && !paths.is_empty() {
            // A destroy does this for the volumes, and the next identity undoes it.
            machine.flush().await?;
        } else if !paths.is_empty() {
            machine.ask(&Request::Unmount { paths: paths.clone() }, CALL_TIMEOUT).await?;
        }
    }
    if matches!(&pattern.source, Source::BuiltIn(template) if template.name == POSTGRESQL_TEMPLATE) {
        machine.run_program(Program::Argv(REHEARSE_POSTGRESQL.map(Into::into).into())).await?;
    }
    if let Err(error) = meter::read_guest(machine, host.now()).await {
        tracing::debug!("a spare is slow to give its figures: {error:#}");
    }
    machine.processors.park().await
}

fn routine(path: String, read_only: bool) -> Volume {
    Volume { path, read_only, grow_to: None, is_routine: true }
}
