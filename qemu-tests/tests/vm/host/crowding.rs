//! What guests share with the host: its neighbour and connection tables, its uplink, and its memory.

use std::time::Instant;

use mayfly_qemu_tests::{Internet, Rig, Sandbox, assert_contains};
use serde_json::json;

use crate::support::guests::{leased_slots, reaches};

/// Gives the start of a command that runs in the slot of the rig's first VMM.
fn in_slot(rig: &Rig) -> String {
    format!("nsenter --net --target {}", rig.vmms()[0].file_name().unwrap().display())
}

/// Checks that the slot of the rig's only sandbox has its three neighbours, and that none counts against the limit.
#[track_caller]
fn assert_neighbours_are_exempt(rig: &Rig) {
    let entries = rig.sh(&format!("ip -4 neighbour | grep ' dev mf'; {} ip -4 neighbour", in_slot(rig)));
    let is_exempt = |entry: &&str| entry.contains("PERMANENT") || entry.contains("extern_learn");
    assert_eq!(entries.lines().count(), 3, "{entries}");
    assert_eq!(entries.lines().filter(is_exempt).count(), 3, "{entries}");
}

fn python(sandbox: &Sandbox, program: &str) -> String {
    sandbox.sh(&format!("python - <<'END'\nimport socket\n{program}\nEND"))
}

#[test]
fn a_slot_takes_no_room_in_the_neighbour_table_even_when_adopted_or_reused() {
    let mut rig = Rig::start(&["--spare-slots", "0"]);
    Internet::attach(&rig);
    let first = rig.create();
    first.sh("ip link set eth0 address 02:00:00:00:00:42");
    assert!(reaches(&first, Internet::WEB));
    assert_neighbours_are_exempt(&rig);

    // This leaves the slot as the first release made it.
    rig.kill();
    let slot = in_slot(&rig);
    rig.sh(&format!(
        "ip neighbour flush nud all; {slot} nft delete table ip pace
         {slot} ip neighbour flush dev uplink nud all; {slot} ip neighbour delete 169.254.77.2 dev guest
         {slot} sysctl --ignore net.ipv4.conf.all.arp_evict_nocarrier=1"
    ));
    assert!(!rig.sh(&format!("ip neighbour; {slot} ip neighbour")).contains("PERMANENT"));
    rig.serve();
    assert!(reaches(&first, Internet::WEB));
    assert_neighbours_are_exempt(&rig);
    assert_contains(&rig.sh(&format!("{slot} nft list table ip pace")), "limit rate over");

    first.destroy();
    assert!(reaches(&rig.create(), Internet::WEB));
    assert_neighbours_are_exempt(&rig);
}

#[test]
#[ignore = "it is left out to keep `./dev test` quick: run `./dev slow-tests`"]
fn both_ends_of_a_connection_are_told_of_a_small_uplink() {
    let rig = Rig::start(&[]);
    let internet = Internet::attach(&rig);
    rig.sh("ip link set wan mtu 1280");
    let count = "add table ip watch; add chain ip watch arrivals { type filter hook prerouting priority 0; }; \
                 add rule ip watch arrivals tcp option maxseg size 1240 counter";
    assert!(internet.command("nft").arg(count).status().unwrap().success());

    let sandbox = rig.create();
    let connect = format!("connection = socket.create_connection(('{}', 80))", Internet::WEB);
    let size = python(&sandbox, &format!("{connect}\nprint(connection.getsockopt(6, socket.TCP_MAXSEG))"));
    assert!(size.parse::<u32>().unwrap() <= 1240, "{size}");
    let offers = internet.command("nft").arg("list table ip watch").output().unwrap();
    assert_contains(&String::from_utf8_lossy(&offers.stdout), "packets 1 ");
    assert_eq!(sandbox.sh("curl -sS http://web.test/bytes/300000 | wc -c"), "300000");
}

/// Opens and closes 600 connections, and then asks 600 questions from one port. It waits only for the first 40
/// connections. Each is read to its end, since the host soon forgets one that is reset.
const FLOOD: &str = r"
for number in range(600):
    with socket.socket() as connection:
        connection.settimeout(30 if number < 40 else 0.005)
        if connection.connect_ex(('203.0.113.80', 80)) == 0:
            connection.settimeout(30)
            connection.sendall(b'GET / HTTP/1.0\r\n\r\n')
            while connection.recv(4096): pass
resolver = socket.socket(type=socket.SOCK_DGRAM)
resolver.settimeout(0.005)
for _ in range(600):
    resolver.sendto(b'\0\1\1\0\0\1\0\0\0\0\0\0\3web\4test\0\0\1\0\1', ('169.254.77.1', 53))
    try: resolver.recv(512)
    except TimeoutError: pass";

#[test]
#[ignore = "it floods the network: run `./dev slow-tests`"]
fn a_guests_short_connections_and_queries_take_only_its_share_of_the_hosts_table() {
    const BURST: usize = 40;
    let rig = Rig::start(&["--vm-connections", &BURST.to_string()]);
    let internet = Internet::attach(&rig);
    let flooder = rig.create();
    let [_, address] = leased_slots(&rig).remove(0);
    let neighbour = rig.create();

    let began = Instant::now();
    python(&flooder, FLOOD);
    let tracked = rig.sh(&format!("conntrack --dump --src {address} 2>/dev/null")).lines().count();
    let questions = internet.questions().len();
    let allowed = BURST + BURST * (began.elapsed().as_secs() as usize + 1) / 20;
    assert!((BURST..=allowed).contains(&tracked), "{tracked} connections, where {allowed} are allowed");
    assert!((BURST..=allowed).contains(&questions), "{questions} questions, where {allowed} are allowed");

    let burst = "for _ in range(15): socket.create_connection(('web.test', 80)).close()";
    python(&neighbour, burst);
    assert!(reaches(&flooder, Internet::WEB));
}

#[test]
#[ignore = "it writes a GiB: run `./dev slow-tests`"]
fn on_a_host_that_runs_from_memory_a_guest_can_fill_its_memory_its_disk_and_a_volume() {
    let mut rig = Rig::empty(&[]);
    rig.sh(&format!("mount -t tmpfs -o size=6G,mode=700 data {:?}", rig.data));
    rig.serve();
    let api = rig.api();
    api.post("/v1/volumes", json!({"name": "data", "size_mb": 512})).expect(201);
    let sandbox = api.create(json!({"volumes": [{"name": "data"}]}));

    sandbox.sh("for file in /big /mnt/data/big; do yes | dd of=$file bs=1M count=400 iflag=fullblock conv=fsync; done");
    sandbox.sh("dd if=/dev/zero of=/dev/null bs=350M count=1");
    assert_eq!(sandbox.destroy()["reason"], "requested");
}
