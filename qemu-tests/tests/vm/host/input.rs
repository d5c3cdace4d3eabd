//! Bad input and a full host.

use std::io::Write;

use mayfly_qemu_tests::{Reply, Rig};
use serde_json::json;

use crate::support::hosts::small_host;

#[test]
fn a_bad_request_is_refused_by_name_and_leaves_nothing() {
    let rig = Rig::start(&[]);
    let api = rig.api();
    let before = rig.settled_census();
    let long = "x".repeat(200_000);
    for (request, status, code, cause) in [
        (json!({"template": "nope"}), 404, "unknown_template", "nope"),
        (json!({"template": "../base"}), 404, "unknown_template", "../base"),
        (json!({"memory": 512}), 400, "invalid_request", "unknown field `memory`"),
        (json!({"network": {"egress": "none", "deny": []}}), 400, "invalid_request", "`deny`"),
        (json!({"network": {"egress": "allow", "allow": ["http://x"]}}), 400, "invalid_request", "http://x"),
        (json!({"cpu": "two"}), 400, "invalid_request", "`cpu`"),
        (json!({"cpu": 0}), 400, "impossible_size", "`cpu`"),
        (json!({"memory_mb": -1}), 400, "invalid_request", "`memory_mb`"),
        (json!({"memory_mb": 1}), 400, "impossible_size", "`memory_mb`"),
        (json!({"memory_mb": u64::MAX}), 400, "impossible_size", "`memory_mb`"),
        (json!({"disk_mb": 2_000_000}), 400, "impossible_size", "`disk_mb`"),
        (json!({"ttl_seconds": 0}), 400, "invalid_request", "`ttl_seconds`"),
        (json!({"max_lifetime_seconds": u64::MAX}), 400, "invalid_request", "`max_lifetime_seconds`"),
        (json!({"metadata": {"a": long}}), 400, "invalid_request", "`metadata.a`"),
        (json!({"metadata": {"a": 1}}), 400, "invalid_request", "`metadata.a`"),
        (json!({"env": {"A=B": "c"}}), 400, "invalid_request", "`env`"),
        (json!({"env": {"A": "nul\0"}}), 400, "invalid_request", "NUL"),
        (json!({"cold": true}), 400, "invalid_request", "`from_snapshot`"),
        (json!({"from_snapshot": "absent"}), 404, "not_found", "no snapshot"),
        (json!({"volumes": [{"name": "v", "path": "/proc"}]}), 400, "invalid_request", "cannot be mounted"),
        (json!({"volumes": [{"name": "v"}, {"name": "v"}]}), 400, "invalid_request", "twice"),
        (json!(["base"]), 400, "invalid_request", "JSON object"),
        (json!({"metadata": {"a": "x".repeat(5 << 20)}}), 413, "too_large", "4194304"),
    ] {
        api.post("/v1/sandboxes", request).refused(status, code, cause);
    }
    let raw = |body: reqwest::blocking::Body| {
        Reply::read(api.request("POST", "/v1/sandboxes").body(body).send().unwrap()).unwrap()
    };
    raw("{\"cpu\": ".into()).refused(400, "invalid_request", "EOF");
    raw("{} {}".into()).refused(400, "invalid_request", "trailing");
    // This body has no length given ahead, and is sent to its end before the reply is read.
    let mut chunked = std::net::TcpStream::connect("127.0.0.1:7878").unwrap();
    let head = format!(
        "POST /v1/sandboxes HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {}\r\nTransfer-Encoding: chunked",
        api.key
    );
    write!(chunked, "{head}\r\nConnection: close\r\n\r\n{:x}\r\n{}\r\n0\r\n\r\n", 9 << 20, " ".repeat(9 << 20))
        .unwrap();
    mayfly_qemu_tests::assert_contains(&std::io::read_to_string(chunked).unwrap(), "too_large");

    for key in ["", "mf_wrong", &api.key[..20]] {
        rig.api_with(key).post("/v1/sandboxes", json!({})).refused(401, "unauthorized", "API key");
    }
    api.get("/v1/sandboxes?colour=red").refused(400, "invalid_request", "`colour`");
    api.get("/v1/sandboxes?limit=0").refused(400, "invalid_request", "`limit`");
    api.get("/v1/receipts?since=yesterday").refused(400, "invalid_request", "`since`");
    api.get("/v1/sandboxes/%ff").refused(400, "invalid_request", "UTF-8");
    api.get("/v1/nothing").refused(404, "not_found", "/v1/nothing");
    api.delete("/v1/audit").refused(405, "method_not_allowed", "DELETE");
    assert!(api.list("/v1/receipts").is_empty());
    rig.assert_census(&before);

    let sandbox = rig.create();
    for (request, cause) in [
        (json!({}), "`cmd` or `argv`"),
        (json!({"cmd": "true", "argv": ["true"]}), "`cmd` or `argv`"),
        (json!({"argv": []}), "`argv[0]`"),
        (json!({"cmd": long}), "`cmd`"),
        (json!({"cmd": "true", "timeout": 1}), "`timeout`"),
        (json!({"cmd": "true", "encoding": "base64", "stdin": "!"}), "`stdin`"),
    ] {
        sandbox.post("/exec", request).refused(400, "invalid_request", cause);
    }
}

#[test]
fn a_full_host_says_when_to_retry_and_starts_nothing() {
    // The host has room for two default guests.
    let rig = small_host(1200.0, &[]);
    let first = rig.create();
    let _second = rig.create();
    let before = rig.settled_census();
    let steps = rig.steps().iter().filter(|step| *step == "commit.plan").count();

    let reply = rig.api().post("/v1/sandboxes", json!({}));
    reply.refused(503, "host_full", "memory");
    assert!(reply.headers["retry-after"].to_str().unwrap().parse::<u32>().is_ok());
    rig.api().post("/v1/sandboxes", json!({"memory_mb": 2048})).refused(400, "impossible_size", "`memory_mb`");
    rig.assert_census(&before);
    assert_eq!(rig.steps().iter().filter(|step| *step == "commit.plan").count(), steps);

    first.destroy();
    rig.create();
}

#[test]
fn every_slot_of_a_small_range_is_used_and_then_the_host_is_full() {
    let rig = Rig::start(&["--slot-range", "10.9.0.0/29"]);
    let first = rig.create();
    let _second = rig.create();
    rig.api().post("/v1/sandboxes", json!({})).refused(503, "host_full", "network slots");
    first.destroy();
    assert_eq!(rig.create().sh("echo reused"), "reused");
}
