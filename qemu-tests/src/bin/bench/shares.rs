//! What one organization's reports, followers and uploads cost another's list and create.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::Result;
use mayfly_qemu_tests::{Api, Events, until};
use serde_json::json;

use crate::measure::{serving, time_of, timed};
use crate::table::Table;

const STEPS: [&str; 2] = ["list", "create"];
const REPORTERS: usize = 3;
const FOLLOWERS: usize = 500;
const UPLOADERS: usize = 2;
const UPLOAD_BYTES: usize = 32 << 20;
/// The samples are taken in this many blocks, with the load off and on by turns.
const BLOCKS: usize = 5;

/// A year of usage of ten sandboxes at a time, for the organization `busy`.
const YEAR_OF_USAGE: &str = "
    WITH RECURSIVE numbers(n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM numbers WHERE n < 350000)
    INSERT INTO usage SELECT 'past' || (n / 100), n, id, NULL, unixepoch() * 1000 - n * 90000, 1, 1, 1, 1, 1, 1
    FROM numbers, orgs WHERE name = 'busy'";

fn sample(api: &Api) -> [Duration; 2] {
    let list = time_of(|| api.get("/v1/sandboxes").expect(200));
    let (sandbox, create) = timed(|| api.create(json!({})));
    sandbox.destroy();
    [list, create]
}

/// Uploads a build's context. The form lacks a name, so the build is refused once the upload has been taken.
fn upload(api: &Api) {
    let context = reqwest::blocking::multipart::Part::bytes(vec![1; UPLOAD_BYTES]).file_name("file");
    let form = reqwest::blocking::multipart::Form::new().part("file", context);
    let reply = api.request("POST", "/v1/templates/build").multipart(form).send().expect("it is answered");
    assert_eq!(reply.status(), 400);
}

/// Runs `work` while `busy` asks for reports, follows its events and uploads as fast as it can.
fn under_load(busy: &Api, work: impl FnOnce()) {
    let is_over = AtomicBool::new(false);
    let done = AtomicUsize::new(0);
    let repeat = |request: fn(&Api)| {
        while !is_over.load(Ordering::Relaxed) {
            request(busy);
            done.fetch_add(1, Ordering::Relaxed);
        }
    };
    let _followers: Vec<_> =
        (0..FOLLOWERS).map(|_| Events::new(busy.request("GET", "/v1/events?follow=true"))).collect();

    std::thread::scope(|scope| {
        for _ in 0..REPORTERS {
            scope.spawn(|| repeat(|api| assert_eq!(api.get("/v1/usage").status, 200)));
        }
        for _ in 0..UPLOADERS {
            scope.spawn(|| repeat(upload));
        }
        until("the load has begun", || done.load(Ordering::Relaxed) > 0);
        work();
        is_over.store(true, Ordering::Relaxed);
    });
}

pub fn report(count: usize) -> Result<()> {
    let mut rig = serving(&[]);
    let busy = rig.new_org("busy");
    let quiet = rig.new_org("quiet");
    rig.stop();
    rusqlite::Connection::open(rig.data.join("ledger.db"))?.execute_batch(YEAR_OF_USAGE)?;
    rig.serve();
    sample(&quiet);

    let mut table = Table::default();
    let per_block = count.div_ceil(BLOCKS);
    for _ in 0..BLOCKS {
        let mut take_block = |kind| (0..per_block).for_each(|_| table.add(kind, STEPS, sample(&quiet)));
        take_block("alone");
        under_load(&busy, || take_block("beside the load"));
    }
    table.print(per_block * BLOCKS);
    for step in STEPS {
        table.compare(&format!("beside the load: {step}"), &format!("alone: {step}"));
    }
    Ok(())
}
