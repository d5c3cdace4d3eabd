//! What past sandboxes cost the present. They are copies of one real sandbox's rows.

use std::time::Duration;

use anyhow::Result;
use mayfly_qemu_tests::Rig;

use crate::{Beside, Table, serving, timed};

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
    let ledger = rusqlite::Connection::open(rig.data.join("ledger.db"));
    ledger
        .and_then(|ledger| ledger.execute_batch(&COPY.replace("COUNT", &count.to_string())))
        .expect("it has the tables");
    rig.serve();
    rig
}

fn sample(rig: &mut Rig) -> [Duration; 3] {
    let [list, audit] = ["/v1/sandboxes", "/v1/audit"].map(|path| timed(|| rig.api().get(path).expect(200)).1);
    rig.stop();
    [list, audit, timed(|| rig.serve()).1]
}

pub fn report(count: usize) -> Result<()> {
    let mut few = with_past(10_000);
    let many = Beside::new(|| with_past(100_000));
    let steps = ["list", "audit", "start-up"];
    let table = Table::of(count, |table| {
        table.add("10,000", steps, sample(&mut few));
        table.add("100,000", steps, many.run(sample));
        Ok(())
    })?;
    steps.iter().for_each(|step| table.compare(&format!("100,000: {step}"), &format!("10,000: {step}")));
    Ok(())
}
