//! The size of the image, and the packs that bring its other templates.

use mayfly_qemu_tests::appliance::{Bus, Lab, Netboot};
use mayfly_qemu_tests::assert_contains;
use serde_json::json;

fn mebibytes(version: &str, file: &str) -> u64 {
    Lab::image(version).join(file).metadata().unwrap().len() >> 20
}

#[test]
fn the_kernel_for_netboot_is_under_100_mib() {
    assert!(mebibytes("1", "netboot/netboot.efi") < 100);
}

#[test]
#[ignore = "needs the image with `base` alone"]
fn a_disk_with_base_alone_is_under_450_mib() {
    assert!(mebibytes("2", "disk.raw") < 450, "it has {} MiB", mebibytes("2", "disk.raw"));
}

#[test]
#[ignore = "boots the appliance twice"]
fn a_pack_is_added_at_once_and_stays_and_a_damaged_one_is_not_served() {
    let lab = Lab::open();
    let mut server = lab.server("one", Netboot::Never, vec![lab.medium_of("2", "DISK", Bus::Virtio)]);
    server.configure(&lab.config_with_ssh("[supervisor]\npool = 'off'"));
    server.power_on();
    let host = server.login(&lab.key);
    assert_eq!(host.templates(), ["base"]);
    let create = host.api().post("/v1/sandboxes", json!({"template": "containers"}));
    create.refused(400, "unsupported", "mayfly host add-pack");

    lab.sh(&format!(
        "ln -s {:?}/packs/* one; head -c 9000000 one/containers.pack >one/short.pack
         tar xf one/containers.pack manifest.json; openssl genpkey -algorithm ed25519 -out other.key
         openssl pkeyutl -sign -rawin -inkey other.key -in manifest.json -out manifest.sig
         tar cf one/forged.pack manifest.json manifest.sig",
        Lab::image("1")
    ));
    host.refused(&["host", "add-pack", "forged.pack"], "signature is not by a key in this image");
    host.refused(&["host", "add-pack", "short.pack"], "cut short");
    host.refused(&["host", "remove-pack", "containers"], "no pack of containers has been added");
    host.refused(&["host", "remove-pack", "../recovery-key"], "takes packs of");
    assert_eq!(lab.ssh(&host, "ls /var/lib/mayfly/host/packs"), "");

    for pack in ["containers.pack", "code-interpreter.pack"] {
        assert_contains(&host.run(&["host", "add-pack", pack]), "is ready");
    }
    host.refused(&["host", "add-pack", "containers.pack"], "has version 1 of containers already");
    let sandbox = host.api().create(json!({"template": "containers"}));
    assert!(sandbox.succeeds("command -v podman"));

    let damage =
        "dd if=/dev/urandom of=/var/lib/mayfly/host/packs/code-interpreter.pack bs=1k seek=50k count=1 conv=notrunc";
    lab.ssh(&host, damage);
    host.run(&["host", "reboot", "--interrupt"]);
    assert!(!server.console().contains("FAILED"), "a unit failed, or a filesystem stayed mounted");
    let status = host.status();
    assert_eq!(status["packs"], json!([{"template": "containers", "version": "1", "added": true}]));
    assert_contains(status["problems"][0].as_str().unwrap(), "the pack of code-interpreter");
    assert_eq!(host.templates(), ["base", "containers"]);

    host.run(&["host", "remove-pack", "code-interpreter"]);
    assert_eq!(lab.ssh(&host, "ls /var/lib/mayfly/host/packs"), "containers.pack");
}
