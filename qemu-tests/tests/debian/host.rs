//! A Debian host in a lab. It has the packages under test in /mnt.

use std::fs;

use base64::prelude::*;
use mayfly_qemu_tests::appliance::{Bus, Disk, Lab, Netboot, Server, has_kvm};
use mayfly_qemu_tests::{eventually, given};

pub struct Debian {
    address: String,
    server: Server,
    lab: Lab,
}

impl Debian {
    /// Boots the host, or gives `None` after saying that the test is skipped.
    pub fn boot(runs_guests: bool) -> Option<Self> {
        let image = given("MAYFLY_TEST_DEBIAN_HOST")?;
        let payload = given("MAYFLY_TEST_DEBIAN_PAYLOAD")?;
        let lab = Lab::open();
        let disks: Vec<Disk> = ["ROOT", "PAYLOAD"].map(|serial| lab.disk(serial, Bus::Virtio)).into();
        lab.sh(&format!("cp --sparse=always {image:?}/disk.raw ROOT.raw; mkfs.ext4 -q -d {payload:?} PAYLOAD.raw 2G"));

        let mut server = lab.server("debian", Netboot::Never, disks);
        if runs_guests {
            server.processors = 2;
        } else if !has_kvm() {
            // This model is much faster to emulate.
            server.add("-cpu", "qemu64");
        }
        let key = BASE64_STANDARD.encode(fs::read(lab.path("ssh-key.pub")).unwrap());
        server.add("-smbios", format!("type=11,value=io.systemd.credential.binary:ssh.authorized_keys.root={key}"));
        server.add("-kernel", image.join("vmlinuz").to_str().unwrap());
        server.add("-initrd", image.join("initrd.img").to_str().unwrap());
        server.add("-append", "root=/dev/disk/by-id/virtio-ROOT rw console=ttyS0 mitigations=off");
        server.power_on();
        server.expect("Multi-User System");

        let address = eventually("it has an address", || {
            let leases = fs::read_to_string(lab.path("leases")).unwrap();
            leases.split(' ').nth(2).map(str::to_owned).ok_or("there is no lease")
        });
        let debian = Self { address, server, lab };
        debian.sh(&format!("mount -r /dev/disk/by-id/virtio-PAYLOAD /mnt; ip route add default via {}", Lab::ADDRESS));
        assert_eq!(debian.sh("ps -o comm= -p $(systemctl show --value --property=MainPID dbus)"), "dbus-daemon");
        Some(debian)
    }

    /// Has systemd shut the host down and boot it again. The packages under test are then no longer mounted.
    pub fn reboot(&mut self) {
        self.server.skip_console();
        self.sh("systemd-run --on-active=2 systemctl reboot");
        self.server.expect("Linux version");
        // Once the login prompt is up, systemd says no more on the console.
        self.server.expect("Debian GNU/Linux 13 debian ttyS0");
        self.sh("systemctl start multi-user.target");
    }

    /// Runs a script as root, and gives its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.lab.ssh_to(&self.address, &format!("set -euo pipefail\n{script}"))
    }

    /// All that a supervisor could leave in the kernel and in systemd.
    pub fn kernel_state(&self) -> String {
        self.sh("ps -e -o comm= | sed -En '/qemu|mayfly|crowd/p'; ip -brief link | cut -d ' ' -f 1; nft list ruleset
                 cat /proc/sys/net/ipv4/ip_forward; systemctl list-units --all --no-legend 'mayfly-*'
                 find /sys/fs/cgroup -name 'mayfly-*'")
    }
}
