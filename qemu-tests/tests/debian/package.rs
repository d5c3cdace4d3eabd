//! The .deb under systemd, from the last release's to a purge.

use std::io::Write;
use std::net::TcpListener;

use mayfly_qemu_tests::appliance::Lab;
use mayfly_qemu_tests::assert_contains;
use serde_json::Value;

use crate::host::Debian;

/// Prints the stub that stands for the root of `containers`. It names the build that it came from.
const CONTAINERS_ROOT: &str = "cat /usr/lib/mayfly/guest/containers.erofs*";

/// Runs the CLI, and gives its JSON.
#[track_caller]
fn mayfly(debian: &Debian, arguments: &str) -> Value {
    serde_json::from_str(&debian.sh(&format!("mayfly --json {arguments}"))).unwrap()
}

fn check(debian: &Debian, name: &str) -> Value {
    let checks = mayfly(debian, "doctor");
    checks.as_array().unwrap().iter().find(|check| check["name"] == name).unwrap().clone()
}

/// Gives what the lab's server says to a sandbox, or `cut`.
fn greeting(debian: &Debian, sandbox: &str) -> String {
    debian.sh(&format!("mayfly exec {sandbox} -- bash -c 'timeout 30 cat </dev/tcp/{}/80 || echo cut'", Lab::ADDRESS))
}

fn assert_a_shutdown_keeps_a_disk_that_it_cannot_hibernate(debian: &mut Debian) {
    debian.sh("mkdir -p /run/faults /run/systemd/system/mayflyd.service.d
               printf '[Service]\\nEnvironment=MAYFLY_FAILPOINTS=/run/faults\\n' >/run/systemd/system/mayflyd.service.d/test.conf
               systemctl daemon-reload; systemctl restart mayflyd");
    let sandbox = debian.sh("mayfly create --persistent --ttl 7200");
    debian.sh(&format!("mayfly exec {sandbox} -- sh -c 'echo unflushed >/note'; printf fail >/run/faults/capture"));

    debian.reboot();

    let accelerator = check(debian, "accelerator");
    assert_eq!(accelerator["verdict"], "ok", "{accelerator}");

    assert_eq!(debian.sh(&format!("mayfly exec {sandbox} -- cat /note")), "unflushed");
    assert_contains(&debian.sh("mayfly --json events"), "sandbox.disk_kept");
    debian.sh(&format!("mayfly rm --yes {sandbox}"));
}

#[test]
#[ignore = "it boots Debian, and runs for many minutes: run `./dev debian-tests`"]
fn the_deb_upgrades_from_the_release_under_a_sandbox_names_firewalld_and_purges() {
    let Some(debian) = &mut Debian::boot(true) else { return };
    let greeter = TcpListener::bind((Lab::ADDRESS, 80)).unwrap();
    std::thread::spawn(move || greeter.incoming().try_for_each(|connection| connection?.write_all(b"hello")));
    let before = debian.kernel_state();

    debian.sh(&format!(
        "dpkg --install /mnt/released.deb
         printf '%s\\n' \"allow_guest_egress = ['{}/32']\" \"pool = 'off'\" 'kvm_probe_seconds = 120' \\
           >>/etc/mayfly/mayflyd.toml
         systemctl restart mayflyd; mayfly login </var/lib/mayfly/admin.key",
        Lab::ADDRESS
    ));
    let old = &debian.sh("mayfly create --ttl 7200");
    let process = debian.sh(&format!("mayfly exec {old} -- sh -c 'sleep 7000 >/dev/null 2>&1 & echo $!'"));
    assert_eq!(greeting(debian, old), "hello");

    debian.sh("dpkg --force-confold --install /mnt/mayfly.deb; systemctl is-active mayflyd");
    assert_eq!(debian.sh(&format!("mayfly exec {old} -- pgrep -x sleep")), process);
    assert_eq!(greeting(debian, old), "hello");
    assert_eq!(debian.sh(CONTAINERS_ROOT), "released", "the upgrade lost a template");
    debian.sh("dpkg --install /mnt/containers.deb");
    assert_eq!(debian.sh(CONTAINERS_ROOT), "mayfly");
    assert_eq!(debian.sh("sysctl --values net.netfilter.nf_conntrack_max"), "1048576");
    for name in ["cgroups", "network", "egress", "limits", "audit"] {
        let check = check(debian, name);
        assert_eq!(check["verdict"], "ok", "{check}");
    }
    assert_eq!(debian.sh("journalctl --unit=mayflyd --grep='up to date|reference' --quiet || true"), "");

    debian.sh("systemctl start firewalld; firewall-cmd --state");
    assert_eq!(greeting(debian, old), "cut");
    let blocked = check(debian, "egress");
    let advice = blocked["detail"].as_str().unwrap();
    assert_contains(advice, "for firewalld, run");
    debian.sh(advice.rsplit('`').nth(1).unwrap());
    assert_eq!(check(debian, "egress")["verdict"], "ok");
    assert_eq!(greeting(debian, old), "hello");
    debian.sh("systemctl stop firewalld; nft destroy table inet firewalld");

    let new = &debian.sh("mayfly create --ttl 7200");
    assert_eq!(greeting(debian, new), "hello");
    for sandbox in [old, new] {
        debian.sh(&format!("mayfly rm --yes {sandbox}"));
        let receipt = mayfly(debian, &format!("receipt {sandbox}"));
        let unit = receipt["resources"].as_array().unwrap().iter().find(|resource| resource["kind"] == "unit");
        assert_eq!(unit.unwrap()["outcome"], "released", "{receipt}");
    }

    assert_a_shutdown_keeps_a_disk_that_it_cannot_hibernate(debian);

    debian.sh("mayfly create; apt-get purge --yes mayfly");
    assert_eq!(debian.kernel_state(), before);
    assert_eq!(debian.sh("find /etc /usr /var/lib -xdev -iname '*mayfly*'"), "");
}
