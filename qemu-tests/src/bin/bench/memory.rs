//! How soon a program that outgrows its memory is killed.

use anyhow::Result;
use serde_json::json;

use crate::measure::{serving, time_of};
use crate::table::Table;

/// A script that keeps strings of 3 kB, as many as its argument says, and exits without freeing them.
const FILL: &str = "import os, sys
held = []
for number in range(int(sys.argv[1])): held.append(str(number).ljust(3000))
os._exit(0)";
const STRINGS_IN_300_MIB: u64 = (300 << 20) / 3000;

/// Each sample has a new sandbox of the default size, whose memory the host has yet to supply.
pub fn report(count: usize) -> Result<()> {
    let rig = serving(&[]);
    let fill = |strings: u64, exit_code: i32| {
        let sandbox = rig.create();
        sandbox.sh("python -c ''");
        let request = json!({"argv": ["python", "-c", FILL, strings.to_string()]});
        let time = time_of(|| assert_eq!(sandbox.exec(request)["exit_code"], exit_code));
        sandbox.destroy();
        [time]
    };
    let table = Table::of(count, |table| {
        table.add("300 MiB", ["exit"], fill(STRINGS_IN_300_MIB, 0));
        table.add("without end", ["exit"], fill(u32::MAX.into(), 137));
        Ok(())
    })?;
    table.compare("without end: exit", "300 MiB: exit");
    Ok(())
}
