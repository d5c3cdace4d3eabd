//! External resources, which a sandbox's disposal destroys by an HTTP call.

use mayfly_qemu_tests::{Internet, Rig, assert_contains};
use serde_json::json;

use crate::support::cli::mayfly;
use crate::support::json::column;
use crate::support::secrets::assert_nowhere;

#[test]
fn outside_resources_go_in_reverse_order_and_are_retried_until_confirmed() {
    let mut rig = Rig::start(&[]);
    let internet = Internet::attach(&rig);
    let sandbox = rig.create();
    let answers = [
        ("a", "204 No Content"),
        ("b", "404 Not Found"),
        ("c", "202 Accepted"),
        ("d", "500 Oops"),
        ("e", "410 Gone"),
        ("f", "302 Found\r\nLocation: /login"),
    ];
    for (name, status) in answers {
        internet.set_answer(&format!("/{name}?t=urlsecret"), status);
        let call = json!({"method": "post", "url": format!("http://web.test/{name}?t=urlsecret"), "headers": {"X-Token": "headersecret"}, "body": "bodysecret"});
        assert_eq!(
            sandbox.post("/resources", json!({"name": name, "destroy": call})).expect(201)["destroy"],
            "POST http://web.test"
        );
    }
    sandbox
        .post("/resources", json!({"name": "a", "destroy": {"url": "http://web.test/"}}))
        .refused(409, "conflict", "\"a\"");
    assert!(internet.requests().is_empty());

    let receipt = sandbox.delete("").expect(502);
    let called: String = internet.requests()[..6].iter().map(|request| &request.line["POST /".len()..][..1]).collect();
    assert_eq!(called, "fedcba");
    let first = &internet.requests()[0];
    assert!(first.headers.contains(&"x-token: headersecret".into()), "{first:?}");
    assert_eq!(first.body_bytes, 10, "{first:?}");
    assert_eq!(
        column(&receipt["resources"], "outcome")[5..],
        ["failed", "already_absent", "failed", "failed", "already_absent", "released"]
    );
    assert_contains(&column(&receipt["resources"], "error")[7], "answered 500");
    rig.assert_no_machines();
    sandbox.post("/resources", json!({"name": "late", "destroy": {"url": "http://web.test/"}})).refused(
        410,
        "sandbox_ended",
        "destroyed",
    );
    for secret in ["urlsecret", "headersecret", "bodysecret"] {
        assert_nowhere(&rig, &sandbox, secret);
    }

    rig.kill();
    rig.serve();
    mayfly(&rig, &["resource", "abandon", &sandbox.id, "f", "--reason", "the account is closed"]);
    internet.set_answer("/c?t=urlsecret", "200 OK");
    internet.set_answer("/d?t=urlsecret", "404 Not Found");
    let receipt = sandbox.await_receipt();
    assert_eq!(
        column(&receipt["resources"], "outcome")[5..9],
        ["abandoned", "already_absent", "already_absent", "released"]
    );
    assert_contains(&column(&receipt["resources"], "error")[5], "may still exist: the account is closed");
    let count = |part: &str| internet.requests().iter().filter(|request| request.line.contains(part)).count();
    assert_eq!([count("/a?"), count("/login")], [1, 0]);
    rig.assert_clean();
}

#[test]
fn the_supervisor_calls_a_private_address_only_if_the_operator_allows_it() {
    let mut rig = Rig::start(&[]);
    let internet = Internet::attach(&rig);
    let sandbox = rig.create();
    let register = |url: &str| sandbox.post("/resources", json!({"name": url, "destroy": {"url": url}}));
    for url in [
        "http://127.0.0.1:7878/v1/me",
        "http://localhost:7878/",
        "http://private.test/",
        "http://192.168.77.80/",
        "http://203.0.113.1/",
    ] {
        register(url).refused(400, "invalid_request", "allow_outbound");
    }
    register("ftp://web.test/").refused(400, "invalid_request", "`url`");

    // What counts is the rule at the time of the call, not at registration.
    let mut restart = |flags: &[&str]| {
        rig.stop();
        rig.flags = flags.iter().map(|flag| flag.to_string()).collect();
        rig.serve();
    };
    restart(&["--allow-outbound", "192.168.77.0/24"]);
    register("http://private.test/").expect(201);
    restart(&[]);
    assert_contains(&sandbox.delete("").expect(502)["resources"][5].to_string(), "allow_outbound");
    assert!(internet.requests().is_empty());
    restart(&["--allow-outbound", "192.168.77.0/24"]);
    assert_eq!(sandbox.await_receipt()["resources"][5]["outcome"], "released");
}
