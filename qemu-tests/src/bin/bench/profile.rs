//! Where the time to a first result goes: in QEMU and the guest, and in the supervisor.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use mayfly_protocol::{Identity, Request};
use mayfly_types::{SandboxId, random_bytes};

use crate::bare::{Bare, Restored, run_script};
use crate::measure::{runtime, serving};
use crate::table::Table;

/// Each second try runs the same code, which by then is mapped and, under emulation, translated.
const STEPS: [&str; 7] =
    ["start and load", "first call", "identity", "command", "call, again", "identity, again", "command, again"];

async fn time_steps(Restored { guest, began, .. }: Restored) -> Result<[Duration; 7]> {
    let mut ends = vec![began, Instant::now()];
    for id in ["first", "second"] {
        guest.tell(&Request::Ping).await?;
        ends.push(Instant::now());
        let identity = Identity {
            hostname: SandboxId::generate().to_string(),
            machine_id: random_bytes(),
            boot_id: random_bytes(),
            seed: random_bytes(),
            unix_nanos: SystemTime::UNIX_EPOCH.elapsed()?.as_nanos().try_into()?,
            env: Default::default(),
            volumes: Vec::new(),
        };
        guest.tell(&Request::Identify(identity)).await?;
        ends.push(Instant::now());
        run_script(&guest, id).await?;
        ends.push(Instant::now());
    }
    Ok(std::array::from_fn(|step| ends[step + 1] - ends[step]))
}

pub fn report(count: usize) -> Result<()> {
    let rig = serving(&[]);
    let runtime = runtime()?;
    let bare = Bare::new(&rig)?;
    Table::of(count, |table| {
        let outcome = runtime.block_on(bare.restore(&rig, time_steps))?;
        table.add("bare QEMU", STEPS, outcome.value);
        Ok(())
    })?;

    let status = rig.cli(&["bench", "--samples", &count.to_string()]).status()?;
    ensure!(status.success(), "`mayfly bench` failed");
    rig.assert_clean();
    Ok(())
}
