//! What the doctor finds wrong with a host, and whether its advice works.

use mayfly_qemu_tests::{Internet, Rig, assert_contains};
use serde_json::Value;

use crate::support::guests::reaches;

fn check(rig: &Rig, name: &str) -> Value {
    let checks = rig.api().get("/v1/doctor").expect(200);
    checks.as_array().unwrap().iter().find(|check| check["name"] == name).unwrap().clone()
}

/// Gives the detail of a check that must be a warning.
#[track_caller]
fn warning(rig: &Rig, name: &str) -> String {
    let check = check(rig, name);
    assert_eq!(check["verdict"], "warning", "{check}");
    check["detail"].as_str().unwrap().into()
}

/// Checks that the doctor warns about egress with these words, and that the last command that it gives mends it.
#[track_caller]
fn follow_advice(rig: &Rig, cause: &str) {
    let detail = warning(rig, "egress");
    assert_contains(&detail, cause);
    rig.sh(detail.rsplit('`').nth(1).unwrap());
    let after = check(rig, "egress");
    assert_eq!(after["verdict"], "ok", "after {detail}: {after}");
}

#[test]
fn the_doctor_names_what_blocks_egress_and_its_commands_mend_it() {
    let rig = Rig::start(&["--spare-slots", "0"]);
    let internet = Internet::attach(&rig);
    assert_contains(&warning(&rig, "egress"), "no default route");
    rig.sh(&format!("ip route add default via {}", Internet::WEB));
    let watch = "add table ip watch; add chain ip watch arrivals { type filter hook prerouting priority 0; }; \
                 add rule ip watch arrivals counter";
    assert!(internet.command("nft").arg(watch).status().unwrap().success());
    assert_eq!(check(&rig, "egress")["verdict"], "ok");

    rig.sh("echo 0 > /proc/sys/net/ipv4/ip_forward");
    follow_advice(&rig, "forwarding is off");
    rig.sh("nft 'add table inet site; add chain inet site through { type filter hook forward priority 0; }; \
            add rule inet site through reject'");
    follow_advice(&rig, "`through` of the nftables table `inet site`");
    rig.sh("iptables-nft --policy FORWARD DROP");
    follow_advice(&rig, "FORWARD chain of iptables,");
    rig.sh("iptables-legacy --append FORWARD --jump DROP");
    follow_advice(&rig, "FORWARD chain of iptables-legacy");

    let arrived = internet.command("nft").arg("list table ip watch").output().unwrap();
    assert_contains(&String::from_utf8_lossy(&arrived.stdout), "packets 0 ");

    // The guest gets the slot that the probes were sent from.
    let sandbox = rig.create();
    let vmm = rig.vmms()[0].file_name().unwrap().display().to_string();
    assert_eq!(rig.sh(&format!("nsenter --net --target {vmm} conntrack --dump 2>/dev/null")), "");
    assert!(reaches(&sandbox, Internet::WEB));
    rig.assert_clean();
}

#[test]
fn the_doctor_names_each_limit_that_is_too_low() {
    let rig = Rig::start(&["--vm-connections", "1000000"]);
    rig.sh("prlimit --nofile=900 --pid $(pgrep --exact mayflyd)");

    let detail = warning(&rig, "limits");
    assert_contains(&detail, "may open 900 files: give its unit `LimitNOFILE=");
    assert_contains(&detail, "run `sysctl -w net.netfilter.nf_conntrack_max=8");
}
