//! What guests can reach. The metadata address is never dialled: its rule is read instead.

use std::net::TcpListener;

use mayfly_qemu_tests::{Internet, Rig, assert_contains, until};
use serde_json::json;

use crate::support::guests::{leased_slots, reaches};

#[test]
fn a_guest_reaches_the_world_by_name_and_its_traffic_is_on_the_receipt() {
    let rig = Rig::start(&[]);
    let internet = Internet::attach(&rig);
    let sandbox = rig.create();
    assert_eq!(sandbox.sh("curl -sS http://web.test/bytes/3000000 | wc -c"), "3000000");
    assert_eq!(internet.requests()[0].from, Internet::HOST);
    assert!(!sandbox.succeeds("getent hosts unknown.test"));

    sandbox.sh("head -c 10M /dev/zero > /tmp/out; curl -sS -H Expect: -T /tmp/out http://web.test/");
    let usage = &sandbox.destroy()["usage"];
    assert_eq!(internet.requests()[1].body_bytes, 10 << 20);
    for (figure, payload) in [("egress_bytes", 10 << 20), ("ingress_bytes", 3_000_000)] {
        assert!((payload..payload * 105 / 100).contains(&usage[figure].as_u64().unwrap()), "{usage}");
    }
}

#[test]
fn the_host_private_ranges_and_other_sandboxes_are_closed() {
    let rig = Rig::start(&[]);
    let internet = Internet::attach(&rig);
    internet.serve(TcpListener::bind("0.0.0.0:80").unwrap());
    let sandbox = rig.create();
    let neighbour = rig.create();
    neighbour.spawn(
        json!({"cmd": "python -c 'import socket, signal; s = socket.create_server((\"\", 80)); signal.pause()'"}),
    );
    until("the neighbour listens", || reaches(&neighbour, "127.0.0.1"));

    assert!(reaches(&sandbox, Internet::WEB));
    let slots = leased_slots(&rig).concat();
    assert_eq!(slots.len(), 4);
    for closed in
        slots.iter().map(String::as_str).chain([Internet::HOST, Internet::PRIVATE, "private.test", "192.168.77.1"])
    {
        assert!(!reaches(&sandbox, closed), "{closed} is reachable");
    }
    // Taking another address gains nothing.
    sandbox.sh(&format!("ip address add {}/32 dev eth0", slots[1]));
    assert!(!sandbox.succeeds(&format!("curl -m 2 --interface {} http://{}/", slots[1], Internet::WEB)));

    let table = rig.sh(&format!("nft list table inet mayfly_{}", rig.instance()));
    assert_contains(&table[table.find("set closed").unwrap()..table.find("set opened").unwrap()], "169.254.0.0/16");
    assert_contains(&table, "ip daddr @closed reject");
}

#[test]
fn the_operator_can_open_a_private_range_but_never_the_slots() {
    let rig = Rig::start(&[
        "--allow-guest-egress",
        "192.168.77.0/24",
        "--allow-guest-egress",
        "10.0.0.0/8",
        "--slot-range",
        "10.9.0.0/24",
    ]);
    Internet::attach(&rig).serve(TcpListener::bind("0.0.0.0:80").unwrap());
    let sandbox = rig.create();
    assert!(reaches(&sandbox, "private.test"));
    assert!(reaches(&sandbox, "192.168.77.1"));
    let [host_end, _] = &leased_slots(&rig)[0];
    assert!(host_end.starts_with("10.9.0."));
    assert!(!reaches(&sandbox, host_end));
    assert!(!reaches(&sandbox, Internet::HOST));
    // The allowed range is reached only within the sandbox's own policy.
    assert!(!reaches(&rig.api().create(json!({"network": {"egress": "none"}})), Internet::PRIVATE));
}
