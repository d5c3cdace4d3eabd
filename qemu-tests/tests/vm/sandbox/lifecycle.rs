//! Creating, listing and expiring sandboxes.

use std::collections::BTreeSet;

use jiff::Timestamp;
use mayfly_qemu_tests::{Rig, assert_contains, in_parallel, until};
use serde_json::json;

use crate::support::json::time;

#[test]
fn base_has_its_tools_and_its_kernel_has_what_containers_need() {
    let rig = Rig::start(&[]);
    let sandbox = rig.create();
    let created = &sandbox.created;
    assert_eq!(
        json!([created["template"], created["cpu"], created["memory_mb"], created["ttl_seconds"]]),
        json!(["base", 1, 512, 300])
    );
    assert!(sandbox.id.len() <= 40);
    assert!(sandbox.id.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit()));
    sandbox.sh("set -e; git --version; curl --version; ssh -V; test -s /etc/ssl/certs/ca-certificates.crt; mv /usr/games /usr/played");
    sandbox.sh("touch /f; python -c '
import os, socket
os.setxattr(\"/f\", \"user.a\", b\"b\")
assert os.getxattr(\"/f\", \"user.a\") == b\"b\"
assert \"AF_VSOCK\" in open(\"/proc/net/protocols\").read()
os.close(os.open(\"/dev/fuse\", os.O_RDWR))'");
    sandbox.sh(
        "set -e; ip link add br0 type bridge; ip link add v0 type veth peer name v1; ip link set v0 master br0
         cd /var/lib/containers; mkdir l u w m; mount -t overlay o -o lowerdir=l,upperdir=u,workdir=w m
         grep -q memory /sys/fs/cgroup/cgroup.controllers; test -e /proc/sys/fs/inotify; test -e /proc/sys/net/netfilter",
    );
    let rootless = json!({"cmd": "unshare --map-root-user --pid --fork --mount-proc --net id -u", "user": "user"});
    assert_eq!(sandbox.exec(rootless)["stdout"], "0\n");
}

#[test]
fn a_new_shape_is_baked_once_and_honoured() {
    let rig = Rig::start(&["--max-bakes", "1"]);
    let cpu = std::thread::available_parallelism().unwrap().get().min(2);
    let shape = json!({"cpu": cpu, "memory_mb": 256, "disk_mb": 300});
    let first = in_parallel(2, 2, |_| rig.api().create(shape.clone()));
    assert!(first.iter().all(|sandbox| sandbox.created["boot_mode"] == "bake"));
    assert_eq!(rig.log().matches("baking").count(), 1);

    let later = rig.api().create(shape);
    assert_eq!(later.created["boot_mode"], "snapshot");
    let sizes = later.sh("nproc; free -m | awk '/Mem/ {print $2}'; df -m --output=size / | tail -n 1");
    let sizes: Vec<usize> = sizes.split_whitespace().map(|size| size.parse().unwrap()).collect();
    assert_eq!(sizes[0], cpu, "{sizes:?}");
    assert!((220..=256).contains(&sizes[1]), "{sizes:?}");
    assert!((270..=300).contains(&sizes[2]), "{sizes:?}");
    let durable = rig.api().get("/v1/audit").expect(200)["durable"].to_string();
    assert!(durable.contains("256 MiB"), "the older bake was not evicted: {durable}");
    assert!(!durable.contains("512 MiB"), "the older bake was not evicted: {durable}");
}

#[test]
fn clones_share_no_randomness_or_identity_and_know_the_time() {
    let rig = Rig::start(&[]);
    let script = "head -c 16 /dev/urandom | base64; cat /proc/sys/kernel/random/boot_id /etc/machine-id; hostname";
    let clones = in_parallel(8, 8, |_| {
        let sandbox = rig.create();
        (sandbox.sh(script), sandbox)
    });
    let distinct: BTreeSet<&str> = clones.iter().flat_map(|(output, _)| output.lines()).collect();
    assert_eq!(distinct.len(), 8 * 4, "{distinct:?}");
    for (output, sandbox) in &clones {
        assert!(output.ends_with(&sandbox.id));
        let before = Timestamp::now().as_millisecond();
        let guest: i64 = sandbox.sh("date +%s%3N").parse().unwrap();
        let after = Timestamp::now().as_millisecond();
        assert!((before - 1000..after + 1000).contains(&guest), "{before} {guest} {after}");
    }
    clones[0].1.sh("echo private > /etc/mine");
    assert!(!clones[1].1.succeeds("test -e /etc/mine"));
    assert!(!rig.create().succeeds("test -e /etc/mine"));
}

#[test]
fn sandboxes_and_receipts_are_filtered_and_paged() {
    let rig = Rig::start(&[]);
    let api = rig.api();
    let [a, b, c] = [("x", "1"), ("x", "2"), ("y' OR 1=1 --", "1")]
        .map(|(job, run)| api.create(json!({"metadata": {"job": job, "run": run}})));
    let ids =
        |path: &str| api.list(path).iter().map(|item| item["id"].as_str().unwrap().to_owned()).collect::<Vec<_>>();
    let check = |list: &str| {
        assert_eq!(ids(list), [&*a.id, &b.id, &c.id]);
        assert_eq!(ids(&format!("{list}?metadata=job=x")), [&*a.id, &b.id]);
        assert_eq!(ids(&format!("{list}?metadata=job=x&metadata=run=1")), [&*a.id]);
        assert_eq!(ids(&format!("{list}?metadata=job%3Dy'+OR+1=1+--")), [&*c.id]);
        assert_eq!(ids(&format!("{list}?limit=1&after={}", a.id)), [&*b.id]);
    };
    check("/v1/sandboxes");
    assert_eq!(b.get("").expect(200), b.created);
    b.get("/receipt").refused(404, "not_found", "has not ended");

    let receipts = [&a, &b, &c].map(|sandbox| sandbox.destroy());
    check("/v1/receipts");
    let [second, third] = [1, 2].map(|index| receipts[index]["ended_at"].as_str().unwrap());
    assert_eq!(ids(&format!("/v1/receipts?since={second}&until={third}")), [&*b.id]);
    assert!(ids("/v1/sandboxes").is_empty());
}

#[test]
fn idleness_ends_a_sandbox_and_only_work_postpones_it() {
    let rig = Rig::start(&[]);
    let sandbox = rig.api().create(json!({"ttl_seconds": 4}));
    assert_eq!(sandbox.sh("sleep 6; echo still here"), "still here");
    let worked_until = Timestamp::now();
    sandbox.spawn(json!({"cmd": "sleep 3000"}));
    // Looking is not activity, and neither is a background command.
    until("it is reaped", || {
        for route in ["/metrics", "/lifecycle", "/logs"] {
            sandbox.get(route);
        }
        sandbox.get("").status == 404
    });
    let receipt = sandbox.await_receipt();
    assert_eq!(receipt["reason"], "idle");
    assert!(time(&receipt["ended_at"]).duration_since(worked_until).as_secs() >= 4);

    let patient = rig.api().create(json!({"ttl_seconds": 3000}));
    let changed = patient.api.send("PATCH", &patient.path("/lifecycle"), json!({"ttl_seconds": 1})).expect(200);
    assert_eq!(json!([changed["ttl_seconds"], changed["persistent"], changed["idle_seconds"]]), json!([1, false, 0]));
    assert_eq!(patient.await_receipt()["reason"], "idle");
    rig.assert_no_machines();
}

#[test]
fn the_maximum_lifetime_ends_a_busy_sandbox() {
    let rig = Rig::start(&[]);
    let sandbox = rig.api().create(json!({"max_lifetime_seconds": 12}));
    sandbox.post("/exec", json!({"cmd": "sleep 3000"})).refused(410, "sandbox_ended", "max_lifetime_seconds");
    let receipt = sandbox.await_receipt();
    assert_eq!(receipt["reason"], "max_lifetime");
    assert!(time(&receipt["ended_at"]) >= time(&sandbox.created["expires_at"]));
}

#[test]
fn the_console_is_followed_and_bounded() {
    let rig = Rig::start(&[]);
    let sandbox = rig.create();
    sandbox.sh("echo first > /dev/console");
    let mut followed = sandbox.follow("/logs?follow=1");
    assert_eq!(followed.next().unwrap().1["line"], "first");
    sandbox.sh("seq 100000 140000 > /dev/console; echo last > /dev/console");
    assert!(followed.any(|(_, data)| data["line"] == "last"));
    let log = sandbox.get("/logs").text;
    assert!(log.len() == 256 * 1024, "{}", log.len());
    assert!(log.ends_with("140000\nlast\n"), "{}", log.len());
    assert_contains(sandbox.destroy()["console_tail"].as_str().unwrap(), "last");
    assert_eq!(followed.next(), None);
}

/// Only at this size does QEMU's loader put the initramfs on the ACPI tables, unless it is kept from it.
#[test]
fn a_guest_of_exactly_two_gib_boots() {
    let rig = Rig::start(&[]);
    assert_eq!(rig.api().create(json!({"memory_mb": 2048})).sh("free --giga | awk '/Mem/ { print $2 }'"), "2");
}
