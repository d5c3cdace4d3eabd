//! Many lifecycles while parts of the fleet are killed and cut off, judged by what the clients saw.
//!
//! `MAYFLY_FLEET_LIFECYCLES` and `MAYFLY_FLEET_SEED` change the count and the seed.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use mayfly_qemu_tests::{Api, Cut, Fleet, Reply, eventually, in_parallel};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

const HOSTS: usize = 3;
const CLIENTS: usize = 5;
const QUOTA: u64 = 4;
const BUDGET: u64 = 100;
/// The credits cover this many budgets at a time.
const BUDGETS: u64 = 2;
const FAULT_TIME: Duration = Duration::from_secs(7);
const CALM_TIME: Duration = Duration::from_secs(6);

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// Gives a number below `bound` that depends only on the seed, what it is for, and `round`.
fn roll(purpose: &str, round: usize, bound: usize) -> usize {
    let digest = Sha256::digest(format!("{} {purpose} {round}", setting("MAYFLY_FLEET_SEED", 1)));
    usize::from(u16::from_le_bytes([digest[0], digest[1]])) % bound
}

/// Counts what the clients know to be held, which the fleet can only have more of.
struct Held {
    count: AtomicU64,
    limit: u64,
}

impl Held {
    fn add(&self) {
        assert!(self.count.fetch_add(1, Ordering::SeqCst) < self.limit, "a limit of {} was passed", self.limit);
    }

    fn remove(&self) {
        self.count.fetch_sub(1, Ordering::SeqCst);
    }
}

struct History {
    api: Api,
    machines: Held,
    budgets: Held,
    created: Mutex<BTreeSet<String>>,
    /// The snapshots that were said to be in the bucket.
    uploaded: Mutex<Vec<String>>,
}

fn is_running(name: &str) -> bool {
    let processes = std::fs::read_dir("/proc").unwrap();
    let mut commands = processes.filter_map(|entry| std::fs::read(entry.ok()?.path().join("cmdline")).ok());
    commands.any(|command| String::from_utf8_lossy(&command).contains(name))
}

impl History {
    /// Repeats a request, under one Idempotency-Key, until it has an answer that is not a passing refusal.
    fn insist(&self, method: &str, path: &str, key: &str, body: &Value) -> Reply {
        eventually(&format!("{method} {path} is answered"), || {
            let request = self.api.request(method, path).header("Idempotency-Key", key).json(body);
            match request.send().and_then(Reply::read) {
                Ok(reply) if ![402, 429, 502, 503, 504].contains(&reply.status) => Ok(reply),
                Ok(reply) => Err(reply.text),
                Err(error) => Err(error.to_string()),
            }
        })
    }

    /// Counts one more in the guest. A second copy of the guest, or an earlier one, would give a number again.
    fn count(&self, path: &str, before: u64) -> u64 {
        let script = json!({"cmd": "echo >>/count; wc -l </count"});
        let result = self.insist("POST", &format!("{path}/exec"), "count", &script).expect(200);
        let count = result["stdout"].as_str().unwrap().trim().parse().unwrap();
        assert!(count > before, "{path} counted {count} after {before}");
        count
    }

    fn lifecycle(&self, number: usize) {
        let kind = roll("kind", number, 20);
        let has_budget = kind < 5;
        let request = json!({"name": format!("life-{number}"), "ttl_seconds": 3600, "max_cost_micros": has_budget.then_some(BUDGET)});
        // A create that was interrupted keeps its name until its host has told of its end.
        let created = eventually("it is created", || {
            let reply = self.insist("POST", "/v1/sandboxes", &format!("create {number}"), &request);
            if reply.status == 201 { Ok(reply.expect(201)) } else { Err(reply.text) }
        });
        let id = created["id"].as_str().unwrap();
        let path = format!("/v1/sandboxes/{id}");
        self.created.lock().unwrap().insert(id.into());
        self.machines.add();
        if has_budget {
            self.budgets.add();
        }

        let count = self.count(&path, 0);
        if kind >= 17 {
            self.machines.remove();
            self.insist("POST", &format!("{path}/hibernate"), "hibernate", &json!({})).expect(200);
            self.await_saved(&path);
            std::thread::sleep(Duration::from_secs(roll("sleep", number, 8) as u64));
            self.count(&path, count);
            self.machines.add();
        } else if kind == 16 {
            let snapshot = self
                .insist("POST", &format!("{path}/snapshots"), &format!("snapshot {number}"), &json!({}))
                .expect(201);
            let snapshot = snapshot["id"].as_str().unwrap();
            self.await_saved(&format!("/v1/snapshots/{snapshot}"));
            self.uploaded.lock().unwrap().push(snapshot.into());
        }

        self.machines.remove();
        if has_budget {
            self.budgets.remove();
        }
        let receipt = self.insist("DELETE", &path, "destroy", &json!({})).expect(200);
        assert_eq!((&receipt["status"], &receipt["reason"]), (&json!("destroyed"), &json!("requested")), "{receipt}");
        let vmms = Vec::from_iter(receipt["resources"].as_array().unwrap().iter().filter(|line| line["kind"] == "vmm"));
        assert!(!vmms.is_empty() || kind >= 17, "{receipt}");
        assert!(vmms.iter().all(|line| !is_running(line["name"].as_str().unwrap())), "{receipt}");
    }

    fn await_saved(&self, path: &str) {
        eventually("it is in the bucket", || {
            let found = self.insist("GET", path, "look", &json!({})).expect(200);
            if found["survives_host_loss"] == true { Ok(()) } else { Err(found) }
        });
    }
}

fn cause_fault(fleet: &mut Fleet, round: usize) {
    let host = roll("host", round, HOSTS);
    match roll("fault", round, 6) {
        0 => {
            fleet.centre.kill_control_plane(host % 2);
            std::thread::sleep(FAULT_TIME / 2);
            fleet.centre.start_control_plane(host % 2);
        }
        1 => {
            fleet.host_mut(host).kill();
            fleet.host_mut(host).serve();
        }
        2 => {
            fleet.centre.stop_postgres();
            fleet.centre.start_postgres();
        }
        cut => {
            fleet.cut(host, [Cut::ToHost, Cut::FromHost, Cut::Both][cut - 3]);
            std::thread::sleep(FAULT_TIME);
            fleet.mend(host);
        }
    }
}

/// Checks from the event log that no sandbox got a machine while it had one, and that each was created and destroyed once.
fn assert_each_ran_in_one_place(api: &Api, created: &BTreeSet<String>) {
    let events = api.list("/v1/events");
    for id in created {
        let of_sandbox = events.iter().filter(|event| event["subject"] == *id);
        let mut steps =
            Vec::from_iter(of_sandbox.map(|event| event["action"].as_str().unwrap().trim_start_matches("sandbox.")));
        steps.retain(|step| ["created", "hibernated", "woke", "destroyed"].contains(step));
        assert_eq!(steps.join(" ").replace(" hibernated woke", ""), "created destroyed", "{id}");
    }
}

#[test]
#[ignore = "it takes half an hour: run `./dev fleet-tests`"]
fn nothing_runs_twice_is_lost_or_passes_a_limit_while_the_fleet_is_killed_and_cut() {
    let prices = ["--price-cpu-hour", "90000000", "--price-storage-gib-month", "900000000000"];
    let host_flags = [&prices[..], &["--reconcile-seconds", "3"]].concat();
    let Some(mut fleet) = Fleet::start(HOSTS, &["--lease-seconds", "5"], &host_flags) else { return };
    let api = fleet.hub.new_org("team");
    fleet.api().send("PUT", "/v1/orgs/team/quota", json!({"sandboxes": QUOTA})).expect(200);
    fleet.api().post("/v1/credits", json!({"org": "team", "amount_micros": BUDGET * BUDGETS})).expect(201);
    let held = |limit| Held { count: AtomicU64::new(0), limit };
    let history = History {
        api: api.clone(),
        machines: held(QUOTA),
        budgets: held(BUDGETS),
        created: Mutex::default(),
        uploaded: Mutex::default(),
    };

    let lifecycles = setting("MAYFLY_FLEET_LIFECYCLES", 2000) as usize;
    let mut faults = 0;
    std::thread::scope(|scope| {
        let clients = scope.spawn(|| in_parallel(lifecycles, CLIENTS, |number| history.lifecycle(number)));
        while !clients.is_finished() {
            std::thread::sleep(CALM_TIME);
            cause_fault(&mut fleet, faults);
            faults += 1;
        }
    });
    fleet.await_clean();

    let created = history.created.into_inner().unwrap();
    let uploaded = history.uploaded.into_inner().unwrap();
    assert_eq!(created.len(), lifecycles);
    assert_each_ran_in_one_place(&api, &created);
    for (number, snapshot) in uploaded.iter().enumerate() {
        let restored =
            api.create(json!({"from_snapshot": snapshot, "host_labels": {"host": Fleet::name_of(number % HOSTS)}}));
        assert!(restored.succeeds("test -s /count"));
        restored.destroy();
    }
    assert_eq!(api.list("/v1/sandboxes"), Vec::<Value>::new());
    assert_eq!(api.get("/v1/credits").expect(200), json!({"balance_micros": BUDGET * BUDGETS, "reserved_micros": 0}));

    let mut bill = api.list("/v1/usage");
    bill.retain(|row| row["kind"] == "sandbox");
    let receipts = api.list("/v1/receipts");
    for figure in ["cpu_ms", "storage_mib_seconds", "cost_micros"] {
        let billed: u64 = bill.iter().map(|row| row[figure].as_u64().unwrap()).sum();
        assert_eq!(
            billed,
            receipts.iter().map(|receipt| receipt["usage"][figure].as_u64().unwrap()).sum::<u64>(),
            "{figure}"
        );
    }
    let moves = api.list("/v1/events").iter().filter(|event| event["action"] == "sandbox.moved").count();
    eprintln!("{lifecycles} lifecycles, {faults} faults, {moves} moves, {} snapshots", uploaded.len());
}
