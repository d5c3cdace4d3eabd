//! A thousand scopes and slots, within the host's default limits.

use mayfly_qemu_tests::appliance::Lab;
use mayfly_qemu_tests::assert_contains;

use crate::host::Debian;

const COUNT: usize = 1000;

/// Runs `crowd` in a copy of the package's unit, and gives what it printed.
#[track_caller]
fn crowd(debian: &Debian, arguments: &str) -> String {
    debian.sh(&format!(
        "mkdir -p /run/systemd/system/crowd.service.d; cd /run/systemd/system
         cp /mnt/mayflyd.service crowd.service
         printf '%s\\n' [Service] Type=oneshot Restart=no WatchdogSec=0 TimeoutStartSec=1h ExecStart= \\
           'ExecStart=/mnt/crowd {arguments}' StandardOutput=truncate:/run/crowd.log >crowd.service.d/test.conf
         systemctl daemon-reload
         systemctl start crowd || {{ cat /run/crowd.log >&2; exit 1; }}
         cat /run/crowd.log"
    ))
}

#[test]
#[ignore = "it boots Debian, and runs for many minutes: run `./dev debian-tests`"]
fn a_thousand_scopes_and_slots_with_traffic_are_made_adopted_and_released() {
    let Some(debian) = Debian::boot(false) else { return };
    assert_eq!(debian.sh("sysctl --values net.ipv4.neigh.default.gc_thresh3"), "1024");
    let before = debian.kernel_state();
    let bus_name_of_systemd =
        "busctl call org.freedesktop.DBus / org.freedesktop.DBus GetNameOwner s org.freedesktop.systemd1";
    let first_name = debian.sh(bus_name_of_systemd);

    assert_contains(&crowd(&debian, &format!("make {} {COUNT}", Lab::ADDRESS)), &format!("{COUNT} are running"));
    let scopes = debian.sh("systemctl list-units --state=running --no-legend 'mayfly-*.scope' | wc -l");
    assert_eq!(scopes, COUNT.to_string());
    assert_eq!(debian.sh("ip -brief link | grep --count ^mf"), COUNT.to_string());

    assert_contains(&crowd(&debian, &format!("finish {}", Lab::ADDRESS)), &format!("released {COUNT}"));
    assert_eq!(debian.kernel_state(), before);
    assert_eq!(debian.sh(bus_name_of_systemd), first_name, "systemd was thrown off the bus");
    let complaints =
        "journalctl --no-pager | sed -En '/table overflow|table full|not allowed to add more|maximum number/p'";
    assert_eq!(debian.sh(complaints), "");
}
