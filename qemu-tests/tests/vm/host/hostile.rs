//! Guests that misbehave, and the limits around them.

use std::fs;

use mayfly_qemu_tests::{Internet, Rig, assert_contains, until};
use serde_json::json;

use crate::support::guests::{HOG, reaches};

/// Takes guest-init's end of the control channel, and pours noise into it.
const RUBBISH: &str = r#"python -c '
import ctypes, os, select
port = next(int(fd) for fd in os.listdir("/proc/1/fd") if "vport" in os.readlink("/proc/1/fd/" + fd))
stolen = ctypes.CDLL(None).syscall(438, os.pidfd_open(1), port, 0)
os.write(stolen, b"rubbish" * 99)
os.write(os.open("/dev/console", os.O_WRONLY), b"begun\n")
while True:
    select.select([], [stolen], [])
    try: os.write(stolen, os.urandom(4096))
    except OSError: pass'"#;

#[test]
fn a_hostile_guest_harms_neither_its_neighbour_nor_its_own_disposal() {
    let rig = Rig::start(&["--meter-seconds", "1"]);
    let neighbour = rig.create();
    let say = "echo begun > /dev/console";
    let freeze =
        format!("cd /sys/fs/cgroup; mkdir cold; echo 1 > cold/cgroup.procs; echo 1 > cold/cgroup.freeze; {say}");
    for (attack, script, evidence) in [
        // It speaks from within, since nothing beside it is sure to get a turn.
        ("fork bomb", format!("f() {{ [ $# != 6 ] || {say}; f $@ x | f $@ x & }}; f"), "begun"),
        ("memory hog", format!("while :; do {HOG}; done"), "Out of memory"),
        (
            "full disk",
            format!("fallocate -l 3800M /most; cat /dev/zero > /rest; {say}; while :; do cat /dev/zero >> /rest; done"),
            "begun",
        ),
        ("console flood", "yes begun > /dev/console".into(), "begun"),
        ("stopped init", freeze, "begun"),
        ("rubbish", RUBBISH.into(), "begun"),
    ] {
        let sandbox = rig.create();
        // The pause lets the reply out before guest-init can no longer send one.
        sandbox.spawn(json!({"cmd": format!("sleep 1; {script}")}));
        until(attack, || sandbox.get("/logs").text.contains(evidence));
        assert_eq!(neighbour.sh("echo answering"), "answering", "beside a {attack}");
        // A destroy that takes 25 seconds is answered with 502, so this is the bound.
        let receipt = sandbox.destroy();
        assert_eq!(receipt["reason"], "requested", "{attack}");
        if attack == "stopped init" {
            assert_contains(receipt["notes"][0].as_str().unwrap(), "the guest's last figures");
        }
    }

    // Nor does a VMM that answers nothing hold it up.
    let sandbox = rig.create();
    rig.signal(&rig.vmms()[1], "STOP");
    assert_contains(&sandbox.destroy()["notes"].to_string(), "cannot stop the guest's processors");
    neighbour.destroy();
    assert!(rig.memory_mib("VmHWM") < 100.0);
    rig.assert_no_machines();
    rig.assert_clean();
}

#[test]
fn each_vm_has_its_limits() {
    let rig = Rig::start(&[
        "--vm-connections",
        "20",
        "--vm-network-mbit",
        "80",
        "--vm-disk-mb-per-second",
        "50",
        "--vm-disk-iops",
        "900",
    ]);
    Internet::attach(&rig);
    let sandbox = rig.create();
    let neighbour = rig.create();
    let connect = "python -c '
import socket
held = []
try:
    while len(held) < 40: held.append(socket.create_connection((\"203.0.113.80\", 80), 3))
except OSError: pass
print(len(held), flush=True)
input()'";
    let holder = sandbox.spawn(json!({"cmd": connect, "open_stdin": true}));
    assert_eq!(sandbox.follow(&format!("{holder}/output")).until_output("\n").0, "20\n");
    assert!(reaches(&neighbour, Internet::WEB));

    let vmm = &rig.vmms()[0];
    let command = fs::read_to_string(vmm.join("cmdline")).unwrap();
    assert_eq!(command.matches("throttling.bps-total=52428800,throttling.iops-total=900").count(), 2);
    let rules = rig.sh(&format!("nsenter --net --target {} nft list ruleset", vmm.file_name().unwrap().display()));
    assert_eq!(rules.matches("limit rate over 10000000 bytes/second").count(), 2, "{rules}");
    assert_contains(&fs::read_to_string(vmm.join("limits")).unwrap(), &(4u64 << 30).to_string());

    let own: Vec<_> =
        rig.census().cgroups.into_iter().filter(|path| path.ends_with(command.split('\0').nth(2).unwrap())).collect();
    let limit = |names: &[&str]| -> u64 {
        let text = own
            .iter()
            .flat_map(|cgroup| names.iter().map(|name| cgroup.join(name)))
            .find_map(|file| fs::read_to_string(file).ok());
        text.unwrap().split_whitespace().next().unwrap().parse().unwrap()
    };
    assert_eq!([limit(&["cpu.max", "cpu.cfs_quota_us"]), limit(&["pids.max"])], [150_000, 129]);
    assert!((776 << 20..=1032 << 20).contains(&limit(&["memory.max", "memory.limit_in_bytes"])));
    assert!(!neighbour.succeeds("fallocate -l 4100M /too-big"));
}
