//! The gate on an update: its boot is good only once its packs are mounted and the supervisor has run a sandbox.
//!
//! It depends on no other part of the new version. If the machine never gets this far, systemd-boot's count runs out.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use mayfly_types::appliance::BOOT_IS_GOOD;

use crate::disk::esp::{self, Esp};
use crate::operations::status;
use crate::system::boot::Boot;
use crate::system::{files, state, tool};

const TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// Runs `work` on the boot disk's ESP, and notes what is installed after it.
pub fn on_esp<T>(device: &str, work: impl FnOnce(&Esp<'_>) -> Result<T>) -> Result<T> {
    esp::writing(device, |esp| {
        let result = work(&esp);
        let installed = esp.installed()?;
        state::change(|state| state.installed = installed).and(result)
    })
}

fn await_sandbox() -> Result<()> {
    let began = Instant::now();
    loop {
        let state = state::read()?;
        let supervisor = status::supervisor()?;
        match supervisor.problem {
            _ if state.failed || state.lacks_own_pack => bail!("{}", state.problems.join("; ")),
            _ if supervisor.proven => return Ok(()),
            Some(problem) => bail!(problem),
            None => ensure!(began.elapsed() < TIMEOUT, "no sandbox ran within {} minutes", TIMEOUT.as_secs() / 60),
        }
        std::thread::sleep(Duration::from_millis(500));
    }
}

pub fn run() -> Result<()> {
    let Boot { version, medium, .. } = Boot::current()?;
    let Some(medium) = medium else { return files::write(BOOT_IS_GOOD, "") };
    let (is_good, installed) = esp::reading(&medium.esp, |esp| Ok((esp.is_good(&version)?, esp.installed()?)))?;
    state::change(|state| state.installed = installed)?;
    if !is_good {
        if let Err(error) = await_sandbox() {
            if let Some(other) = on_esp(&medium.esp, |esp| esp.fall_back_from(&version))? {
                state::problem(error.context(format!("version {version} failed its trial, so going back to {other}")))?;
                // For the console to show it.
                std::thread::sleep(Duration::from_secs(2));
                return tool::reboot();
            }
            // There is nothing to go back to, and so nothing to hold back for.
            state::problem(error.context(format!("version {version} failed its trial, and there is no other")))?;
        }
        on_esp(&medium.esp, |esp| esp.bless(&version))?;
    }
    files::write(BOOT_IS_GOOD, "")
}
