//! Each sandbox's own egress policy.

use mayfly_qemu_tests::{Internet, Rig, until};
use serde_json::json;

use crate::support::cli::mayfly;
use crate::support::guests::{leased_slots, reaches};

/// Holds a connection to the web server open, and prints `echoed` for each line of input that comes back.
const ECHO: &str = r"exec 3<>/dev/tcp/203.0.113.80/80; printf 'GET /echo HTTP/1.1\r\n\r\n' >&3
    while read line; do echo $line >&3; read -t 3 back <&3 && echo echoed || echo cut; done";

#[test]
fn a_policy_binds_addresses_names_and_open_connections_and_can_change() {
    let rig = Rig::start(&[]);
    let internet = Internet::attach(&rig);
    let sandbox = rig.api().create(json!({"network": {"egress": "none"}}));
    let reach = |hosts: [&str; 3]| hosts.map(|host| reaches(&sandbox, host));
    assert_eq!(reach([Internet::WEB, "web.test", "leak.other.test"]), [false; 3]);

    mayfly(&rig, &["network", &sandbox.id, "--allow", "*.web.test", "--allow", "private.test"]);
    assert_eq!(reach([Internet::WEB, "web.test", "leak.other.test"]), [false; 3]);
    assert!(internet.questions().is_empty(), "{:?}", internet.questions());
    assert_eq!(reach(["a.web.test", "private.test", Internet::OTHER]), [true, false, false]);
    // Nor can it ask the name server for itself, or go by IPv6.
    sandbox.succeeds(&format!(r"printf '\0\1\1\0\0\1\0\0\0\0\0\0\4leak\0\0\1\0\1' > /dev/udp/{}/53", Internet::DNS));
    sandbox.sh("echo 0 > /proc/sys/net/ipv6/conf/eth0/disable_ipv6");
    let slot = rig.vmms()[0].file_name().unwrap().display().to_string();
    assert_eq!(
        rig.sh(&format!("nsenter --net --target {slot} ip -6 address; ip -6 address | grep ': mf' || [ $? = 1 ]")),
        ""
    );
    assert!(internet.questions().iter().all(|name| !name.contains("leak")));

    mayfly(&rig, &["network", &sandbox.id, "--allow", "203.0.113.81/32"]);
    assert_eq!(reach([Internet::WEB, "other.test", Internet::OTHER]), [false, false, true]);

    mayfly(&rig, &["network", &sandbox.id, "--open"]);
    let echo = sandbox.spawn(json!({"cmd": ECHO, "open_stdin": true}));
    let mut output = sandbox.follow(&format!("{echo}/output"));
    let mut ping = || {
        sandbox.api.request("POST", &sandbox.path(&format!("{echo}/stdin"))).body("ping\n").send().unwrap();
        output.until_output("\n").0
    };
    assert_eq!(ping(), "echoed\n");
    mayfly(&rig, &["network", &sandbox.id, "--no-network"]);
    assert_eq!(ping(), "cut\n");
}

#[test]
fn a_reused_slot_inherits_no_route_counter_or_connection() {
    let rig = Rig::start(&["--spare-slots", "0"]);
    Internet::attach(&rig);
    let first = rig.api().create(json!({"network": {"egress": "allow", "allow": ["web.test", "203.0.113.81"]}}));
    first.sh("getent hosts web.test");
    first.spawn(json!({"cmd": ECHO, "open_stdin": true}));
    let [_, address] = leased_slots(&rig).remove(0);
    let tracked = || rig.sh(&format!("conntrack --dump --src {address} 2>/dev/null"));
    until("its connection is tracked", || tracked().contains("ESTABLISHED"));
    first.destroy();
    assert_eq!(tracked(), "");

    let second = rig.api().create(json!({"network": {"egress": "allow", "allow": ["web.test"]}}));
    assert_eq!(leased_slots(&rig)[0][1], address);
    let slot = rig.vmms()[0].file_name().unwrap().display().to_string();
    assert_eq!(rig.sh(&format!("nsenter --net --target {slot} conntrack --dump 2>/dev/null")), "");
    assert!(!reaches(&second, Internet::WEB));
    assert!(!reaches(&second, Internet::OTHER));
    // The slot itself may have answered the host's ARP request.
    assert!([0, 42, 84].contains(&second.destroy()["usage"]["egress_bytes"].as_u64().unwrap()));
}

#[test]
fn the_host_does_not_become_a_router() {
    let mut rig = Rig::seeded(&[]);
    Internet::attach(&rig);
    rig.sh("echo 0 > /proc/sys/net/ipv4/ip_forward");
    rig.serve();
    rig.kill();
    rig.serve();
    let rules = rig.sh("nft list ruleset");
    assert!(rules.lines().any(|rule| rule.matches("\"wan\"").count() == 2 && rule.ends_with("drop")), "{rules}");
    rig.stop();
    assert_eq!(rig.sh("cat /proc/sys/net/ipv4/ip_forward"), "0\n");
}
