//! Metrics, logs, TLS, drain mode, and a private datacenter's settings.

use std::fs;

use mayfly_qemu_tests::{Internet, Rig, URL, assert_contains};
use serde_json::{Value, json};

use crate::support::cli::{mayfly, outcome};

#[test]
fn drain_mode_metrics_and_json_logs_tell_the_state() {
    let mut rig = Rig::start(&["--log-format", "json"]);
    let api = rig.api();
    let sandbox = rig.create();
    assert_eq!(mayfly(&rig, &["drain", "on"]), "Drain mode is on; sandboxes: 1");
    rig.kill();
    rig.serve();
    api.post("/v1/sandboxes", json!({})).refused(503, "host_draining", "maintenance");
    api.get("/readyz").refused(503, "host_draining", "maintenance");
    assert_eq!(sandbox.sh("echo served"), "served");
    assert_contains(&api.get("/metrics").text, "mayfly_drain_mode 1");
    mayfly(&rig, &["drain", "off"]);
    rig.create().destroy();

    let metrics = api.get("/metrics").text;
    for line in [
        "mayfly_sandboxes{status=\"running\"} 1",
        "mayfly_creates_total{result=\"host_draining\"} 1",
        "mayfly_create_seconds_count 1",
        "mayfly_destroys_total{reason=\"requested\"} 1",
        "mayfly_promised_bytes{resource=\"memory\"} 536870912",
    ] {
        assert_contains(&metrics, line);
    }
    let lines: Vec<Value> = rig.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines.iter().any(|line| line["message"] == "adopted" && line["span"]["sandbox"] == sandbox.id),
        "{lines:?}"
    );
}

#[test]
fn tls_and_a_private_authority_search_list_and_proxy_reach_guests_and_the_supervisor() {
    let mut rig = Rig::seeded(&[]);
    let internet = Internet::attach(&rig);
    let [authority, certificate, key] = rig.make_certificates();
    // The supervisor's own API is the private HTTPS server that both must trust. The web server plays the proxy.
    let flags = format!(
        "--listen 0.0.0.0:7878 --tls-cert {certificate} --tls-key {key} --ca-file {authority} --dns-search web.test \
         --allow-guest-egress 203.0.113.1/32 --allow-outbound 203.0.113.1/32 --proxy http://me:proxysecret@web.test --no-proxy 203.0.113.1 --no-proxy www"
    );
    rig.flags = flags.split_whitespace().map(str::to_owned).collect();
    rig.authority = Some(fs::read(&authority).unwrap());
    rig.serve();
    let https = URL.replace("http", "https");
    assert_eq!(outcome(rig.cli(&["ls"]).env("MAYFLY_URL", &https).env("MAYFLY_CA_FILE", &authority)).0, 0);
    assert_contains(&outcome(rig.cli(&["ls"]).env("MAYFLY_URL", &https)).2, "UnknownIssuer");
    assert_eq!(outcome(&mut rig.cli(&["ls"])).0, 1);

    let sandbox = rig.create();
    assert_contains(&sandbox.sh("curl -sS https://203.0.113.1:7878/readyz"), "accelerator");
    assert_eq!(sandbox.sh("curl -sS http://www/direct; sudo curl -sS http://far.test/guest"), "hellohello");
    assert!(!sandbox.sh("env").contains("proxysecret"));
    for url in ["http://far.test/supervisor", "http://www/short", "https://203.0.113.1:7878/absent"] {
        sandbox.post("/resources", json!({"name": url, "destroy": {"url": url}})).expect(201);
    }
    assert_eq!(sandbox.destroy()["resources"][5]["outcome"], "already_absent");
    let requests = internet.requests();
    let lines: Vec<_> = requests.iter().map(|request| &request.line).collect();
    assert_eq!(
        lines,
        ["GET /direct", "GET http://far.test/guest", "DELETE /short", "DELETE http://far.test/supervisor"]
    );
    let has_credentials = |index: usize| {
        requests[index].headers.iter().any(|header| header.to_lowercase().starts_with("proxy-authorization"))
    };
    assert_eq!([1, 2, 3].map(has_credentials), [false, false, true]);
}
