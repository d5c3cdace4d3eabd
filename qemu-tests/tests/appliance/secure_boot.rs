//! Secure Boot, and the root under dm-verity.

use std::os::unix::fs::FileExt;

use mayfly_qemu_tests::appliance::{Bus, Lab, Netboot};
use mayfly_qemu_tests::assert_contains;

fn flip_byte(file: &std::fs::File, at: u64) {
    let mut byte = [0];
    file.read_exact_at(&mut byte, at).unwrap();
    file.write_all_at(&[!byte[0]], at).unwrap();
}

#[test]
#[ignore = "boots the appliance twice"]
fn a_machine_of_2_gib_netboots_but_not_with_an_altered_root() {
    let mut lab = Lab::open();
    let image = Lab::image("1");
    lab.sh(&format!("cp --recursive {image:?}/netboot files"));
    lab.serve_pxe(&lab.path("files"));
    lab.offer("default", &lab.config(""));
    let root = std::fs::File::options().read(true).write(true).open(lab.path("files/mayfly.root")).unwrap();
    let mut server = lab.server("one", Netboot::Http, Vec::new());
    server.memory_mb = 2048;
    server.enrol(&image.join("secure-boot.der"));

    flip_byte(&root, 100 << 20);
    server.power_on();
    assert_contains(&server.expect("Mayfly cannot boot: the root at"), "is damaged: it is not what was signed");
    server.expect("BdsDxe");
    assert!(!server.console().contains("API"));

    flip_byte(&root, 100 << 20);
    server.expect("from network, Secure Boot on");
    let host = server.login(&lab.key);
    host.assert_serves();
    eprintln!("{}", host.run(&["host", "status"]));
}

#[test]
#[ignore = "boots the appliance three times"]
fn the_image_boots_by_pxe_and_from_disk_and_a_root_with_a_flipped_byte_does_not_serve() {
    let mut lab = Lab::open();
    let image = Lab::image("1");
    lab.serve_pxe(&image.join("netboot"));
    lab.offer("default", &lab.config("[install]\ndisk.path = '/dev/vda'"));
    let disk = lab.disk("DISK", Bus::Virtio).booting(2);
    let mut server = lab.server("one", Netboot::Pxe, vec![disk.clone()]);
    server.enrol(&image.join("secure-boot.der"));
    server.power_on();
    server.expect("from network, Secure Boot on");
    server.expect("from /dev/vda, Secure Boot on");
    server.login(&lab.key).assert_serves();

    server.power_cut();
    flip_byte(&disk.open(), disk.partition_offset(3) + (100 << 20));
    // With this order, the firmware goes on to the disk.
    for argument in &mut server.arguments {
        *argument = argument.replace("bootindex=1", "bootindex=3");
    }
    server.power_on();
    server.expect("Mayfly cannot boot: the root of version 1 is damaged");
    server.expect("BdsDxe");
    assert!(!server.console().rsplit_once("is damaged").unwrap().1.contains("API"));
}

#[test]
#[ignore = "is of no use without the other test of Secure Boot"]
fn firmware_that_trusts_another_key_refuses_the_image() {
    let lab = Lab::open();
    lab.sh("openssl req -x509 -newkey rsa:2048 -noenc -subj /CN=other -keyout other.key -outform DER -out other.der");
    let mut server = lab.server("one", Netboot::Never, vec![lab.medium("DISK", Bus::Virtio)]);
    server.enrol(&lab.path("other.der"));
    server.power_on();
    assert!(server.expect("BdsDxe: failed to load").contains("Access Denied"));
}
