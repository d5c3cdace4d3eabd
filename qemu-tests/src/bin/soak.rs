//! `./dev soak [LIFECYCLES] [SEED]`: mixed lifecycles, four at a time, while the supervisor and VMMs are killed.
//!
//! The supervisor is killed only in the first half. Through the second, one process lives on, so that growth in its
//! memory or descriptors would show.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mayfly_qemu_tests::{Api, Internet, Reply, Rig, Sandbox, eventually, in_parallel, until};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

const AT_ONCE: usize = 4;
/// One kill in this many lifecycles, on average.
const VMM_KILL_ODDS: u64 = 20;
const SUPERVISOR_KILL_ODDS: u64 = 25;
const MAX_GROWTH: f64 = 1.15;

/// The same seed gives the same choices, though not the same races.
fn roll(seed: u64, purpose: &str, number: usize) -> u64 {
    Sha256::digest(format!("{seed} {purpose} {number}"))[..8].iter().fold(0, |roll, byte| roll << 8 | u64::from(*byte))
}

/// Sends a request again until a supervisor has answered it, and gives that answer.
fn insist(api: &Api, method: &str, path: &str, key: &str, body: &Value) -> Reply {
    eventually("the supervisor answers", || {
        let reply = api.request(method, path).header("Idempotency-Key", key).json(body).send().and_then(Reply::read);
        reply.ok().filter(|reply| reply.status != 503).ok_or("it does not")
    })
}

/// Any of these may find its VMM killed. A snapshot that was answered must start all the same.
fn save_and_restore(api: &Api, sandbox: &Sandbox, number: usize) {
    let post = |path: &str, body: Value| insist(api, "POST", path, &format!("{number}{path}"), &body);
    let destroy = |made: Reply| {
        insist(api, "DELETE", &api.sandbox(made.expect(201)).path(""), "", &Value::Null).expect(200);
    };
    let snapshot = post(&sandbox.path("/snapshots"), json!({}));
    post(&sandbox.path("/hibernate"), json!({}));
    Some(post(&sandbox.path("/fork"), json!({}))).into_iter().filter(|fork| fork.status == 201).for_each(destroy);
    if snapshot.status == 201 {
        let restore = || post("/v1/sandboxes", json!({"from_snapshot": snapshot.expect(201)["id"]}));
        destroy(eventually("the snapshot starts", || {
            Some(restore()).filter(|made| made.status == 201).ok_or("it does not")
        }));
    }
}

/// Gives the id of the sandbox whose create was answered, and whether it has an outside resource.
fn lifecycle(api: &Api, seed: u64, number: usize) -> (String, bool) {
    let kind = roll(seed, "kind", number) % 20;
    let request = match kind {
        0 => json!({"ttl_seconds": 1}),
        1 => json!({"max_lifetime_seconds": 5}),
        2 | 3 => json!({"secret_env": {"TOKEN": "soak"}, "network": {"egress": "allow", "allow": ["web.test"]}}),
        _ => json!({"metadata": {"number": number.to_string()}}),
    };
    // A create fails if its own VMM is the one that is killed.
    let create = || {
        Some(insist(api, "POST", "/v1/sandboxes", &number.to_string(), &request)).filter(|reply| reply.status == 201)
    };
    let sandbox = api.sandbox(eventually("the create succeeds", || create().ok_or("it does not")).expect(201));
    let call =
        |method, rest: &str, body: Value| insist(api, method, &sandbox.path(rest), &format!("{number}{rest}"), &body);
    let reply = match kind {
        0 | 1 => return (sandbox.id, false),
        2 => call("POST", "/exec", json!({"cmd": "exec 3<>/dev/tcp/web.test/80"})),
        3 | 4 => call("POST", "/keys", json!({})),
        5 | 6 => call(
            "POST",
            "/resources",
            json!({"name": "db", "destroy": {"url": format!("http://web.test/{}", sandbox.id)}}),
        ),
        7 => call("POST", "/processes", json!({"argv": ["sleep", "300"]})),
        8 => call("PUT", "/fs?path=/file", json!("content")),
        9 | 10 => call("POST", "/exec", json!({"argv": ["true"]})),
        11 | 12 => call("PUT", "/network", json!({"egress": "none"})),
        13 if number.is_multiple_of(2) => {
            save_and_restore(api, &sandbox, number);
            call("GET", "", Value::Null)
        }
        _ => call("GET", "", Value::Null),
    };
    // Anything else is a fault, whatever was killed.
    assert!([200, 201, 404, 410].contains(&reply.status), "lifecycle {number}: {reply:?}");
    call("DELETE", "?snapshots=delete", Value::Null).expect(200);
    (sandbox.id, matches!(kind, 5 | 6) && reply.status == 201)
}

fn main() -> Result<()> {
    let argument = |index, default| std::env::args().nth(index).map_or(Ok(default), |text| text.parse::<u64>());
    let usage = "usage: ./dev soak [LIFECYCLES] [SEED]";
    let count = argument(1, 2000).context(usage)? as usize;
    let seed = argument(2, 1).context(usage)?;
    let mut rig = Rig::empty(&["--spare-slots", "40", "--meter-seconds", "2", "--reconcile-seconds", "10"]);
    rig.flags.extend(["--pool", "warm", "--pool-seconds", "5"].map(Into::into));
    let internet = Internet::attach(&rig);
    rig.serve();
    rig.create().destroy();
    let api = rig.api();
    let before = rig.settled_census();
    let began = Instant::now();
    let accelerator = api.get("/readyz").expect(200)["accelerator"].clone();
    let rig = Mutex::new(rig);
    let kills = [AtomicUsize::new(0), AtomicUsize::new(0)];

    let run = |number: usize| {
        let answered = lifecycle(&api, seed, number);
        // The other lifecycles are somewhere in their own course.
        let mut rig = rig.lock().expect("no worker has panicked");
        if roll(seed, "vmm", number).is_multiple_of(VMM_KILL_ODDS) {
            let vmms = rig.vmms();
            if let Some(victim) = vmms.get(roll(seed, "victim", number) as usize % vmms.len().max(1)) {
                rig.signal(victim, "KILL");
                kills[0].fetch_add(1, Ordering::Relaxed);
            }
        }
        if number < count / 2 && roll(seed, "supervisor", number).is_multiple_of(SUPERVISOR_KILL_ODDS) {
            std::thread::sleep(Duration::from_millis(roll(seed, "delay", number) % 300));
            rig.kill();
            rig.serve();
            kills[1].fetch_add(1, Ordering::Relaxed);
        }
        answered
    };
    println!(
        "accelerator {accelerator}, seed {seed}\n\n{:>10}{:>14}{:>13}",
        "lifecycles", "resident MiB", "descriptors"
    );
    let mut answered = Vec::new();
    let mut samples = Vec::new();
    for tenth in 0..10 {
        let from = count * tenth / 10;
        let to = count * (tenth + 1) / 10;
        answered.extend(in_parallel(to - from, AT_ONCE, |offset| run(from + offset)));
        until("the last have expired", || api.list("/v1/sandboxes").is_empty());
        let rig = rig.lock().expect("no worker has panicked");
        rig.assert_no_machines();
        until("the store is as it was", || rig.census().files == before.files);
        rig.assert_clean();
        let census = rig.settled_census();
        // A slot whose VMM was adopted joins the pool, with its namespace, tap and netlink socket.
        let descriptors = census.descriptors.len() + 3 * before.links.len() - 3 * census.links.len();
        println!("{to:>10}{:>14.1}{descriptors:>13}", rig.memory_mib("VmRSS"));
        samples.push((rig.memory_mib("VmRSS"), descriptors, census));
    }

    let receipts: BTreeMap<String, Value> =
        api.list("/v1/receipts").into_iter().map(|receipt| (text(&receipt["id"]), receipt)).collect();
    let called = internet.requests();
    for (id, has_resource) in &answered {
        ensure!(
            receipts.get(id).is_some_and(|receipt| !text(&receipt["reason"]).starts_with("create")),
            "{id} was answered, then lost"
        );
        ensure!(
            !has_resource || called.iter().any(|request| request.line.ends_with(id)),
            "{id}'s outside resource survives"
        );
    }
    for row in api.list("/v1/usage").into_iter().filter(|row| !text(&row["group"]).starts_with("snap")) {
        let usage = receipts[&text(&row["group"])]["usage"].as_object().context("a receipt has no usage")?;
        ensure!(
            usage.iter().all(|(name, figure)| row[name] == *figure),
            "the bill {row} is not the receipt's {usage:?}"
        );
    }
    let mut reasons = BTreeMap::new();
    for receipt in receipts.values() {
        ensure!(receipt["status"] == "destroyed", "{receipt}");
        *reasons.entry(text(&receipt["reason"])).or_insert(0) += 1;
    }
    let [vmms, supervisors] = kills.map(AtomicUsize::into_inner);
    let seconds = began.elapsed().as_secs();
    println!(
        "\n{count} lifecycles in {seconds} s; killed {supervisors} supervisors and {vmms} VMMs; receipts: {reasons:?}"
    );

    let (warm, ..) = &samples[5];
    let (last, _, after) = &samples[9];
    ensure!(
        after.files == before.files && after.mounts == before.mounts && after.processes == before.processes,
        "residue: {after:?}"
    );
    ensure!(
        samples.iter().all(|(_, descriptors, _)| *descriptors == before.descriptors.len()),
        "descriptors are not flat"
    );
    ensure!(last / warm <= MAX_GROWTH, "memory grew from {warm:.1} to {last:.1} MiB");
    println!("no residue; memory at the end is {:.2}x that at six tenths", last / warm);
    Ok(())
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}
