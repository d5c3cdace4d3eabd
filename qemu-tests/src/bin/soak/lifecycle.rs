//! One sandbox's life, lived by a client that retries whenever the supervisor is away.

use mayfly_qemu_tests::{Api, Sandbox};
use serde_json::{Value, json};

use crate::client::{create, destroy, send_until_answered};
use crate::dice::Dice;
use crate::writer;

const KINDS: u64 = 20;
const WRITER: u64 = 14;

/// A sandbox whose create was answered.
pub struct Answered {
    pub id: String,
    pub has_external_resource: bool,
    /// How many answered writes were read back from their drives.
    pub checked_writes: usize,
}

/// Takes a snapshot, hibernates and forks. Any of these may find its VMM killed, but a snapshot that was answered must
/// start all the same.
fn save_and_restore(api: &Api, sandbox: &Sandbox, number: usize) {
    let post = |rest: &str| {
        let path = sandbox.path(rest);
        send_until_answered(api, "POST", &path, &format!("{number}{path}"), &json!({}))
    };
    let snapshot = post("/snapshots");
    post("/hibernate");

    let fork = post("/fork");
    if fork.status == 201 {
        destroy(&api.sandbox(fork.expect(201)));
    }

    if snapshot.status == 201 {
        let request = json!({"from_snapshot": snapshot.expect(201)["id"]});
        let restored = create(api, "the snapshot starts", &format!("{number}/v1/sandboxes"), &request);
        destroy(&restored);
    }
}

/// Runs the lifecycle with this number. Kinds 0 and 1 leave their sandboxes to a timer.
pub fn run(api: &Api, dice: Dice, number: usize) -> Answered {
    let kind = dice.roll("kind", number) % KINDS;
    if kind == WRITER {
        let written = writer::run(api, number);
        return Answered { id: written.sandbox, has_external_resource: false, checked_writes: written.checked };
    }
    let request = match kind {
        0 => json!({"ttl_seconds": 1}),
        1 => json!({"max_lifetime_seconds": 5}),
        2 | 3 => json!({"secret_env": {"TOKEN": "soak"}, "network": {"egress": "allow", "allow": ["web.test"]}}),
        _ => json!({"metadata": {"number": number.to_string()}}),
    };
    let sandbox = create(api, "the create succeeds", &number.to_string(), &request);

    let call = |method, rest: &str, body: Value| {
        send_until_answered(api, method, &sandbox.path(rest), &format!("{number}{rest}"), &body)
    };
    let reply = match kind {
        0 | 1 => return Answered { id: sandbox.id, has_external_resource: false, checked_writes: 0 },
        2 => call("POST", "/exec", json!({"cmd": "exec 3<>/dev/tcp/web.test/80"})),
        3 | 4 => call("POST", "/keys", json!({})),
        5 | 6 => {
            let url = format!("http://web.test/{}", sandbox.id);
            call("POST", "/resources", json!({"name": "db", "destroy": {"url": url}}))
        }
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
    Answered { id: sandbox.id, has_external_resource: matches!(kind, 5 | 6) && reply.status == 201, checked_writes: 0 }
}
