//! Usage and its cost.

use mayfly_qemu_tests::{Internet, Rig, assert_contains, until};
use serde_json::{Value, json};

use crate::support::cli::mayfly;
use crate::support::json::time;

const FIGURES: [&str; 6] =
    ["cpu_ms", "memory_mib_seconds", "storage_mib_seconds", "egress_bytes", "ingress_bytes", "cost_micros"];

fn figures(usage: &Value) -> [u64; 6] {
    FIGURES.map(|name| usage[name].as_u64().unwrap())
}

#[test]
fn usage_survives_crashes_counts_once_and_says_who_spent_it() {
    // One micro for each millisecond of CPU, and one for each KiB sent.
    let mut rig = Rig::start(&["--meter-seconds", "1", "--price-cpu-hour", "3600000", "--price-egress-gib", "1048576"]);
    Internet::attach(&rig);
    let api = rig.api();
    let team = "=cmd(\"a,b\")";
    let sandbox = api.create(json!({"metadata": {"team": team}}));
    let send = "head -c 2M /dev/zero > /tmp/out; sync; curl -sS -H Expect: -T /tmp/out http://web.test/";
    for _ in 0..2 {
        sandbox.sh(send);
        rig.kill();
        rig.serve();
    }
    until("a tick has it", || {
        api.list("/v1/usage").first().is_some_and(|row| row["egress_bytes"].as_u64() > Some(4 << 20))
    });
    let receipt = sandbox.destroy();
    let [cpu, memory, storage, egress, _, cost] = figures(&receipt["usage"]);
    assert!((4 << 20..(4 << 20) * 105 / 100).contains(&egress), "{receipt}");
    assert!(storage > 0, "{receipt}");
    assert_eq!(cost, cpu + egress / 1024);
    let lived = time(&receipt["ended_at"]).duration_since(time(&receipt["created_at"])).as_millis() as u64;
    let most = 512 * (lived - sandbox.created["boot_ms"].as_u64().unwrap()) / 1000 + 1;
    assert!((most - 1536..=most).contains(&memory), "{memory} {most}");

    // The slot is used again, and its next guest starts from nothing.
    let member = api.post("/v1/keys", json!({})).expect(201);
    let quiet = rig.api_with(member["key"].as_str().unwrap()).create(json!({})).destroy();
    assert_eq!(figures(&quiet["usage"])[3..5], [0, 0]);

    let key = api.get("/v1/me").expect(200)["key"]["id"].clone();
    for (grouping, groups) in [
        ("sandbox", [&receipt["id"], &quiet["id"]]),
        ("key", [&key, &member["id"]]),
        ("metadata.team", [&json!(team), &Value::Null]),
    ] {
        let rows: Vec<_> = api
            .list(&format!("/v1/usage?group_by={grouping}"))
            .iter()
            .map(|row| (row["group"].clone(), figures(row)))
            .collect();
        assert_eq!(
            rows,
            [(groups[0].clone(), figures(&receipt["usage"])), (groups[1].clone(), figures(&quiet["usage"]))]
        );
    }
    let boundary = quiet["created_at"].as_str().unwrap();
    for (filter, expected) in [("since", &quiet), ("until", &receipt)] {
        let rows = api.list(&format!("/v1/usage?{filter}={boundary}"));
        assert_eq!(rows.len(), 1);
        assert_eq!(figures(&rows[0]), figures(&expected["usage"]));
    }
    let csv = api.get("/v1/usage?group_by=metadata.team&format=csv").text;
    assert!(csv.starts_with(&format!("group,{}\n\"'=cmd(\"\"a,b\"\")\",{cpu},", FIGURES.join(","))), "{csv}");
    api.get("/v1/usage?group_by=1;DROP").refused(400, "invalid_request", "`group_by`");
    assert_contains(&mayfly(&rig, &["usage", "--by", "metadata.team", "--since", "1h"]), team);
}

#[test]
fn what_is_kept_is_metered_and_old_records_go() {
    let keep = ["--keep-receipts-days", "0.00003", "--keep-events-days", "0.00003", "--keep-usage-days", "0.0001"];
    let rig =
        Rig::start(&[&keep[..], &["--reconcile-seconds", "1", "--price-storage-gib-month", "1073741824"]].concat());
    let api = rig.api();
    let template = &api.get("/v1/audit").expect(200)["durable"][0];
    assert_eq!(template["monthly_cost_micros"], template["size_bytes"]);
    until("the store is metered", || {
        api.list("/v1/usage?org=*")
            .iter()
            .any(|row| row["group"] == "store" && row["storage_mib_seconds"].as_u64() > Some(0))
    });

    let old = api.create(json!({"metadata": {"a": "b"}}));
    let stuck = api.create(json!({"metadata": {"a": "b"}}));
    old.destroy();
    rig.arm("release.directory", "fail");
    stuck.delete("").expect(502);
    until("the old records have gone", || api.list("/v1/events").is_empty() && api.list("/v1/usage").is_empty());
    assert_eq!(old.get("/receipt").status, 404);
    assert_eq!(stuck.get("/receipt").status, 200);
    let ledger = rusqlite::Connection::open(rig.data.join("ledger.db")).unwrap();
    let left = "SELECT holder FROM resources UNION SELECT id FROM sandboxes UNION SELECT subject FROM usage_labels";
    let holders = || -> Vec<String> {
        ledger.prepare(left).unwrap().query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
    };
    // Behind a fleet's address, the records above were the centre's. The host deletes its own in a round of its own.
    until("the ledger has only the one that is stuck", || holders() == [stuck.id.clone()]);
}
