//! What a long history costs a list, an audit and a start. The past sandboxes are copies of one real sandbox's rows.

use std::time::Duration;

use anyhow::Result;
use mayfly_qemu_tests::Rig;

use crate::measure::{serving, time_of};
use crate::second_rig::SecondRig;
use crate::table::Table;

const COPY: &str = "
    CREATE TEMP TABLE copies AS
      WITH RECURSIVE numbers(n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM numbers WHERE n < COUNT) SELECT n FROM numbers;
    INSERT INTO resources (org, holder, kind, name, detail, outcome, closed_at)
      SELECT org, holder || n, kind, name || n, detail, outcome, closed_at FROM copies, resources;
    INSERT INTO usage SELECT subject || n, period, org, key, at, cpu, memory, storage, egress, ingress, cost FROM copies, usage;
    INSERT INTO events SELECT org, id + n * 100, at, actor, action, subject || n, detail FROM copies, events;
    INSERT INTO sandboxes (id, org, record, tally, ending, ended_at, confirmed_at)
      SELECT id || n, org, replace(record, id, id || n), tally, ending, ended_at - n, confirmed_at - n FROM copies, sandboxes;";

fn with_past(count: usize) -> Rig {
    let mut rig = serving(&[]);
    rig.stop();
    let ledger = rusqlite::Connection::open(rig.data.join("ledger.db")).expect("the ledger opens");
    ledger.execute_batch(&COPY.replace("COUNT", &count.to_string())).expect("it has the tables");
    drop(ledger);
    rig.serve();
    rig
}

fn sample(rig: &mut Rig) -> [Duration; 3] {
    let list = time_of(|| rig.api().get("/v1/sandboxes").expect(200));
    let audit = time_of(|| rig.api().get("/v1/audit").expect(200));
    rig.stop();
    let start_up = time_of(|| rig.serve());
    [list, audit, start_up]
}

pub fn report(count: usize) -> Result<()> {
    let mut few = with_past(10_000);
    let many = SecondRig::start(|| with_past(100_000));
    let steps = ["list", "audit", "start-up"];
    let table = Table::of(count, |table| {
        table.add("10,000", steps, sample(&mut few));
        table.add("100,000", steps, many.run(sample));
        Ok(())
    })?;
    for step in steps {
        table.compare(&format!("100,000: {step}"), &format!("10,000: {step}"));
    }
    Ok(())
}
