//! A/B updates. Image 0 is the last release's, image 2 is good and brings no pack, and image 3 has a guest that cannot
//! boot.

use std::process::Stdio;

use mayfly_chunks::Store;
use mayfly_qemu_tests::appliance::{ALL_TEMPLATES, Bus, Lab, Login, Netboot, Owned, Server};
use mayfly_qemu_tests::{assert_contains, program};
use serde_json::{Value, json};

fn installed(lab: &Lab) -> (Server, Login) {
    let mut server = lab.server("one", Netboot::Never, vec![lab.medium("DISK", Bus::Virtio)]);
    server.configure(&lab.config(""));
    server.power_on();
    let host = server.login(&lab.key);
    (server, host)
}

fn bundle(version: &str) -> String {
    Lab::image(version).join("update.tar").to_str().unwrap().into()
}

/// The version that runs, and those that are installed.
fn versions(host: &Login) -> (Value, Vec<String>) {
    let status = host.status();
    let word = |one: &Value| format!("{} {}", one["version"], one["standing"]).replace('"', "");
    (status["version"].clone(), status["installed"].as_array().unwrap().iter().map(word).collect())
}

#[test]
#[ignore = "boots the appliance five times"]
fn a_good_update_sticks_even_after_one_that_lost_power_and_can_be_rolled_back() {
    let lab = Lab::open();
    let (mut server, host) = installed(&lab);
    let before = server.disks[0].written_bytes();
    let interrupted = Owned::start(host.cli(&["host", "update", &bundle("2")]).stderr(Stdio::null()));
    server.expect("installing version 2");
    let slot = server.disks[0].partition_offset(5) + (32 << 20);
    mayfly_qemu_tests::until("the root is being written", || {
        !lab.sh(&format!("od -An -j {slot} -N 64 DISK.raw | tr -d '0 *\\n'")).is_empty()
    });
    server.power_cut();
    drop(interrupted);
    assert!(server.disks[0].written_bytes() > before);
    server.power_on();
    let receipt = server.login(&lab.key).assert_serves();
    assert_eq!(versions(&host), (json!("1"), vec!["1 good".into()]));

    host.run(&["host", "update", &bundle("2")]);
    server.power_cut();
    server.power_on();
    server.login(&lab.key).assert_serves();
    assert_eq!(versions(&host), (json!("2"), vec!["2 good".into(), "1 good".into()]));
    assert_eq!(host.templates(), ALL_TEMPLATES, "the update brought no pack, so those before must be kept");
    host.refused(&["host", "update", &bundle("1")], "a downgrade must be forced");

    host.run(&["host", "rollback"]);
    assert_eq!(versions(&host), (json!("1"), vec!["2 bad".into(), "1 good".into()]));
    host.run(&["receipt", receipt["id"].as_str().unwrap()]);
    host.refused(&["host", "rollback"], "no good version");
}

#[test]
#[ignore = "boots the appliance three times"]
fn a_wrongly_signed_update_is_refused_and_one_that_cannot_run_a_sandbox_goes_back() {
    let lab = Lab::open();
    let (_server, host) = installed(&lab);
    let receipt = host.assert_serves();
    lab.sh(&format!(
        "tar xf {} manifest.json verity; openssl genpkey -algorithm ed25519 -out other.key
         openssl pkeyutl -sign -rawin -inkey other.key -in manifest.json -out manifest.sig
         tar cf one/forged.tar manifest.json manifest.sig verity; head -c 9000000 {0} >one/short.tar",
        bundle("2")
    ));
    host.refused(&["host", "update", "forged.tar"], "signature is not by a key in this image");
    host.refused(&["host", "update", "short.tar"], "cut short");
    assert_eq!(versions(&host), (json!("1"), vec!["1 good".into()]));

    host.refused(&["host", "update", &bundle("3")], "version 3 failed, and the host went back to 1");
    assert_eq!(versions(&host), (json!("1"), vec!["3 bad".into(), "1 good".into()]));
    assert_contains(&host.run(&["host", "logs", "-u", "mayfly-boot-check"]), "version 3 failed its trial");
    host.run(&["receipt", receipt["id"].as_str().unwrap()]);
    host.assert_serves();
}

#[test]
#[ignore = "boots the appliance three times"]
fn a_hibernated_sandbox_wakes_after_an_update_and_after_a_rollback() {
    let lab = Lab::open();
    let (_server, host) = installed(&lab);
    host.api().create_volume("data", 32);
    let persistent = host.api().create(json!({"persistent": true, "ttl_seconds": 9000, "volumes": [{"name": "data"}]}));
    persistent.start_counter("/mnt/data/log");
    assert_eq!(persistent.count(), 1);

    lab.sh(&format!(
        "tar xf {} manifest.json; sed -i 's/QEMU [0-9.]*/QEMU 99.0/' manifest.json
         openssl pkeyutl -sign -rawin -inkey {:?} -in manifest.json -out manifest.sig
         tar cf one/other-qemu.tar manifest.json manifest.sig",
        bundle("2"),
        Lab::image("2").with_file_name("keys/update.key")
    ));
    host.refused(
        &["host", "update", "other-qemu.tar"],
        &format!("could not resume these sandboxes: {}", persistent.id),
    );
    host.refused(&["host", "update", "--strand", "other-qemu.tar"], "cut short");

    // Each reboot hibernates it. Version 2 has a guest of its own, so version 1's must have been kept.
    for (count, change) in (2..).zip([&["host", "update", &bundle("2")][..], &["host", "rollback"]]) {
        host.run(change);
        assert_eq!(persistent.status(), "hibernated");
        assert_eq!(persistent.count(), count);
    }
    assert_eq!(versions(&host), (json!("1"), vec!["2 bad".into(), "1 good".into()]));
    persistent.destroy();
    assert_contains(&host.run(&["audit"]), "Clean");
}

#[test]
#[ignore = "boots the appliance three times"]
fn the_released_image_takes_the_update_keeps_its_templates_and_rolls_back() {
    let lab = Lab::open();
    let mut server = lab.server("one", Netboot::Never, vec![lab.medium_of("0", "DISK", Bus::Virtio)]);
    server.configure(&lab.config("[supervisor]\npool = 'off'"));
    server.power_on();
    let host = server.login(&lab.key);
    let persistent = host.api().create(json!({"persistent": true, "ttl_seconds": 9000}));
    persistent.start_counter("/tmp/log");
    assert_eq!(persistent.count(), 1);
    let released_templates = host.api().list("/v1/templates");

    host.run(&["host", "update", &bundle("1")]);
    assert_eq!(versions(&host), (json!("1"), vec!["1 good".into(), "0 good".into()]));
    assert_eq!(host.templates(), ALL_TEMPLATES);
    assert_eq!(host.api().list("/v1/templates"), Vec::from_iter(released_templates.iter().map(after_update)));
    assert_eq!(persistent.count(), 2);
    let from_pack = host.api().create(json!({"template": "containers"}));
    assert!(from_pack.succeeds("command -v podman"));
    from_pack.destroy();

    host.run(&["host", "rollback"]);
    assert_eq!(versions(&host), (json!("0"), vec!["1 bad".into(), "0 good".into()]));
    assert_eq!(host.api().list("/v1/templates"), released_templates);
    assert_eq!(persistent.count(), 3);
    persistent.destroy();
    assert_contains(&host.run(&["audit"]), "Clean");
}

/// Gives a released template as today's image shows it: with today's root, and more memory for the interpreter.
fn after_update(released: &Value) -> Value {
    let name = released["name"].as_str().unwrap();
    let root = program("guest").join(format!("{name}.erofs"));
    let mut template = released.clone();
    template["digest"] = json!(format!("sha256:{}", Store::digest(&root).unwrap()));
    if name == "code-interpreter" {
        template["memory_mb"] = json!(1024);
    }
    template
}
