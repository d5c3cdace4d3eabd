//! One sandbox's life, lived by a client that retries whenever the supervisor is away.

use mayfly_qemu_tests::{Api, Reply, Sandbox, eventually};
use serde_json::{Value, json};

use crate::dice::Dice;

const KINDS: u64 = 20;

/// A sandbox whose create was answered.
pub struct Answered {
    pub id: String,
    pub has_external_resource: bool,
}

/// Sends a request with an idempotency key until a supervisor has answered it, and gives that answer.
fn send_until_answered(api: &Api, method: &str, path: &str, key: &str, body: &Value) -> Reply {
    eventually("the supervisor answers", || {
        let request = api.request(method, path).header("Idempotency-Key", key).json(body);
        match request.send().and_then(Reply::read) {
            Ok(reply) if reply.status != 503 => Ok(reply),
            _ => Err("it does not"),
        }
    })
}

/// Creates a sandbox, and tries again if that fails, as it does when its own VMM is the one that is killed.
fn create(api: &Api, what: &str, key: &str, request: &Value) -> Sandbox {
    let reply = eventually(what, || {
        let reply = send_until_answered(api, "POST", "/v1/sandboxes", key, request);
        if reply.status == 201 { Ok(reply) } else { Err("it does not") }
    });
    api.sandbox(reply.expect(201))
}

fn destroy(sandbox: &Sandbox) {
    send_until_answered(&sandbox.api, "DELETE", &sandbox.path(""), "", &Value::Null).expect(200);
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
        0 | 1 => return Answered { id: sandbox.id, has_external_resource: false },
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
    Answered { id: sandbox.id, has_external_resource: matches!(kind, 5 | 6) && reply.status == 201 }
}
