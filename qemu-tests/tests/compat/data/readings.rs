//! Reads all that an [`Inventory`] names through the API, without changing any of it.

use mayfly_qemu_tests::{Api, Reply, Rig};
use serde_json::{Map, Value, json};

use crate::data::inventory::Inventory;

/// Fields that change as time passes, or that depend on the host and not on what was stored.
const VARYING_FIELDS: [&str; 5] = ["idle_seconds", "next_at", "cannot_resume", "held_bytes", "monthly_cost_micros"];

/// The replies, by the path that was read. What the tenant read is under `tenant`.
pub fn read_everything(rig: &Rig, inventory: &Inventory) -> Value {
    let admin = rig.api_with(&inventory.admin_key);
    let mut readings = read_paths(&admin, &operators_paths(inventory));

    // The other rows of usage go on growing.
    let mut usage = admin.list("/v1/usage");
    usage.retain(|row| row["group"] == inventory.destroyed);
    assert_eq!(usage.len(), 1, "the destroyed sandbox has no usage");
    readings["/v1/usage"] = usage.into();

    let tenants_paths = ["/v1/me", "/v1/volumes", "/v1/kept"].map(Into::into);
    readings["tenant"] = read_paths(&rig.api_with(&inventory.tenant_key), &tenants_paths);
    readings["sandbox's key"] = read_paths(&rig.api_with(&inventory.sandbox_key), &["/v1/me".into()]);
    readings["revoked key"] = rig.api_with(&inventory.revoked_key).get("/v1/me").status.into();

    remove_varying_fields(&mut readings);
    readings
}

/// None of these shows the running sandbox, which a recorded ledger cannot bring along.
fn operators_paths(inventory: &Inventory) -> Vec<String> {
    let Inventory { hibernated, destroyed, snapshot, remote_snapshot, build, run, input_file, output_file, .. } =
        inventory;
    let paths = format!(
        "me orgs keys keys?org=tenant events events?org=tenant
         sandboxes?status=hibernated sandboxes/{hibernated} sandboxes/{hibernated}/lifecycle
         sandboxes/{hibernated}/network sandboxes/{hibernated}/resources
         receipts sandboxes/{destroyed}/receipt
         snapshots snapshots/{snapshot} snapshots/{remote_snapshot} volumes/data volumes/asleep
         templates/warm templates/builds templates/builds/{build}/logs repositories
         connections models credits credits/postings workflows schedules schedules/leap-day/starts
         runs runs/{run} runs/{run}/events runs/{run}/deliveries files files/{input_file} files/{output_file}"
    );
    paths.split_whitespace().map(|path| format!("/v1/{path}")).collect()
}

fn read_paths(api: &Api, paths: &[String]) -> Value {
    let mut readings = Map::new();
    for path in paths {
        let reply = api.get(path);
        assert_eq!(reply.status, 200, "GET {path}: {}", reply.text);
        readings.insert(path.clone(), content(&reply));
    }
    readings.into()
}

/// A stream of events becomes the list of their data.
fn content(reply: &Reply) -> Value {
    let parse = |text: &str| serde_json::from_str(text).unwrap_or_else(|_| json!(text));
    if reply.headers["content-type"].to_str().unwrap().starts_with("text/event-stream") {
        return reply.text.lines().filter_map(|line| line.strip_prefix("data: ")).map(parse).collect();
    }
    parse(&reply.text)
}

fn remove_varying_fields(value: &mut Value) {
    match value {
        Value::Object(members) => {
            members.retain(|name, _| !VARYING_FIELDS.contains(&name.as_str()));
            members.values_mut().for_each(remove_varying_fields);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_varying_fields),
        _ => {}
    }
}
