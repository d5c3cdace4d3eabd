//! A client that tries again whenever the supervisor is away, or the host is full.

use mayfly_qemu_tests::{Api, Reply, Sandbox, eventually};
use reqwest::blocking::RequestBuilder;
use serde_json::Value;

/// Sends a request until a supervisor has answered it, and gives that answer.
pub fn until_answered(request: impl Fn() -> RequestBuilder) -> Reply {
    eventually("the supervisor answers", || match request().send().and_then(Reply::read) {
        Ok(reply) if reply.status != 503 => Ok(reply),
        other => Err(other),
    })
}

/// Sends JSON with an idempotency key until a supervisor has answered it.
pub fn send_until_answered(api: &Api, method: &str, path: &str, key: &str, body: &Value) -> Reply {
    until_answered(|| api.request(method, path).header("Idempotency-Key", key).json(body))
}

/// Creates a sandbox, and tries again if that fails, as it does when its own VMM is the one that is killed.
pub fn create(api: &Api, what: &str, key: &str, request: &Value) -> Sandbox {
    let reply = eventually(what, || {
        let reply = send_until_answered(api, "POST", "/v1/sandboxes", key, request);
        if reply.status == 201 { Ok(reply) } else { Err(reply) }
    });
    api.sandbox(reply.expect(201))
}

pub fn destroy(sandbox: &Sandbox) {
    send_until_answered(&sandbox.api, "DELETE", &sandbox.path(""), "", &Value::Null).expect(200);
}
