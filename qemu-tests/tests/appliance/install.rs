//! Installing: the choice of disk, disks that fail, controllers, power cuts, and encryption.

use mayfly_qemu_tests::appliance::{Bus, Disk, Fault, Lab, Login, Netboot, Server};
use mayfly_qemu_tests::{assert_contains, until};
use serde_json::json;

/// A server with these disks and the installer's stick, whose place in the boot order is 2.
fn with_stick(lab: &Lab, disks: &[Disk]) -> Server {
    let mut disks = disks.to_vec();
    disks.insert(disks.len() / 2, lab.medium("STICK", Bus::Usb));
    let mut server = lab.server("one", Netboot::Never, disks);
    server.virtualization = false;
    server
}

#[test]
#[ignore = "boots the appliance twice"]
fn only_the_chosen_disk_changes_and_a_failing_one_fails_the_install() {
    let lab = Lab::open();
    let faulty = |serial, fault| Disk { fault: Some(fault), ..lab.disk(serial, Bus::Virtio) };
    let target = Disk { sector_bytes: 4096, ..lab.disk("TARGET", Bus::Nvme).booting(3) };
    let blank = lab.disk("BLANK", Bus::Nvme);
    let used = lab.disk("USED", Bus::Ahci);
    lab.sh("mkfs.vfat USED.raw");
    let disks = [blank, faulty("FAILS", Fault::FailsWrites), used, target, faulty("LOSES", Fault::LosesWrites)];
    let mut server = with_stick(&lab, &disks);
    let stamp = |disk: &Disk| ["BLANK", "USED", "STICK"].contains(&&*disk.serial).then(|| disk.last_written());
    let before: Vec<_> = server.disks.iter().map(stamp).collect();
    server.configure(&lab.config(""));
    server.power_on();
    let host = server.login(&lab.key);
    let config = |disk: &str| host.file("config.toml", &lab.config(&format!("[install]\ndisk = {{ {disk} }}")));
    for (disk, cause) in [
        ("min_gb = 10", "ambiguous"),
        ("serial = 'STICK'", "no disk matches"),
        ("serial = 'USED'", "holds data (vfat): set `install.wipe = true`"),
        ("serial = 'FAILS'", "Input/output error"),
        ("serial = 'LOSES'", "the install failed"),
    ] {
        host.refused(&["host", "config", config(disk)], cause);
    }
    server.skip_console();
    assert_contains(&host.run(&["host", "config", config("serial = 'TARGET'")]), "Installed on /dev/nvme");

    server.expect("making the data partition");
    let status = server.login(&lab.key).status();
    assert!(status["booted_from"].as_str().unwrap().starts_with("/dev/nvme"), "{status}");
    assert_eq!(status["data"], "disk", "{status}");
    assert_eq!(status["configuration"], "the API", "the credential, which is no news, has replaced it");
    assert_eq!(server.disks.iter().map(stamp).collect::<Vec<_>>(), before);
}

#[test]
#[ignore = "boots the appliance three times"]
fn an_install_that_loses_power_is_made_again() {
    let lab = Lab::open();
    let target = lab.disk("TARGET", Bus::VirtioScsi).booting(1);
    let drive = lab.config_drive(&lab.config("[install]\ndisk.min_gb = 10"));
    let mut server = with_stick(&lab, &[target.clone(), drive]);
    server.power_on();
    // By then it has partitions, and would count as holding data.
    server.expect("reading back what was installed");
    server.power_cut();
    assert!(target.written_bytes() > 100 << 20);
    server.power_on();
    server.expect("installing on /dev/sd");
    server.expect("installed on /dev/sd");
    server.expect("making the data partition");
    server.power_cut();
    server.disks = vec![target];
    server.virtualization = true;
    server.power_on();
    server.login(&lab.key).assert_serves();
}

#[test]
#[ignore = "boots the appliance twice"]
fn an_install_behind_a_raid_controller_boots() {
    let lab = Lab::open();
    let target = lab.disk("TARGET", Bus::Megasas);
    let mut server = with_stick(&lab, std::slice::from_ref(&target));
    server.configure(&lab.config("[install]\ndisk.min_gb = 10"));
    server.add("-action", "reboot=shutdown");
    server.power_on();
    server.expect("installed on /dev/sd");
    until("it has rebooted", || !server.is_on());
    server.power_cut();
    // A real controller brings the firmware a driver, and QEMU's does not. So the firmware gets a copy of the ESP alone.
    let for_firmware = lab.disk("FIRMWARE", Bus::Virtio).booting(1);
    lab.sh("cp --sparse=always TARGET.raw FIRMWARE.raw; sfdisk --delete FIRMWARE.raw 2 3 4 5");
    server.disks = vec![for_firmware, target];
    server.power_on();
    let status = server.login(&lab.key).status();
    assert_eq!([&status["booted_from"], &status["data"]], ["/dev/sda", "disk"]);
}

/// A host with encrypted data, its recovery key, and a key that it has made.
fn encrypted(lab: &Lab) -> (Server, Login, [String; 2]) {
    let mut server = lab.server("one", Netboot::Never, vec![lab.medium("DISK", Bus::Nvme)]);
    server.virtualization = false;
    server.fit_tpm();
    server.configure(&lab.config("hostname = 'vault'\n[data]\nencrypt = true"));
    server.power_on();
    let host = server.login(&lab.key);
    let keys = [host.run(&["host", "recovery-key"]), host.run(&["key", "create"])];
    (server, host, keys)
}

#[test]
#[ignore = "boots the appliance three times"]
fn encrypted_data_opens_with_the_tpm_or_the_recovery_key() {
    let lab = Lab::open();
    let (mut server, host, [recovery_key, made]) = encrypted(&lab);
    assert_eq!(host.status()["data"], "encrypted_disk");
    let offset = server.disks[0].partition_offset(6);
    assert_eq!(lab.sh(&format!("dd if=DISK.raw bs=1 skip={offset} count=4 status=none")), "LUKS");

    server.power_cut();
    server.fit_tpm();
    server.power_on();
    server.expect("Type the recovery key to unlock");
    server.type_line("wrong");
    server.expect("that was not the recovery key");
    server.type_line(&recovery_key);
    server.expect("  State     starting");
    assert_eq!(server.login(&lab.key).status()["problems"].as_array().unwrap().len(), 1);
    assert!(!server.console().contains(&recovery_key));

    server.power_cut();
    server.power_on();
    assert_eq!(server.login(&lab.key).fingerprint, host.fingerprint);
    host.run(&["host", "ca", "--api-key", &made]);

    server.type_line("reset-key");
    server.expect("Type the recovery key for a new admin key");
    assert!(!server.console().contains("mf_"));
    server.type_line(&recovery_key);
    host.run(&["host", "ca", "--api-key", &server.fact("Key")]);
}

#[test]
#[ignore = "boots the appliance twice"]
fn a_reset_erases_the_data_and_starts_again_with_the_given_configuration() {
    let lab = Lab::open();
    let (mut server, host, [recovery_key, made]) = encrypted(&lab);
    host.refused(&["host", "reset", "--confirm", "other"], "not this host's");
    let next = host.file("next.toml", &lab.config("hostname = 'fresh'\n[data]\nencrypt = true"));
    host.run(&["host", "reset", "--confirm", "vault", "--config", next]);
    server.expect("making the data partition");
    let fresh = server.login(&lab.key);
    assert_ne!(fresh.fingerprint, host.fingerprint);
    assert_ne!(fresh.run(&["host", "recovery-key"]), recovery_key);
    assert_eq!(fresh.status()["hostname"], json!("fresh"));
    fresh.refused(&["host", "ca", "--api-key", &made], "key");
}
