//! Booting from `mayfly pxe serve` beside another DHCP server, and from an operator's own servers.

use mayfly_qemu_tests::appliance::{ALL_TEMPLATES, Bus, Lab, Netboot, tool_file};
use mayfly_qemu_tests::assert_contains;
use serde_json::json;

fn lab() -> Lab {
    let mut lab = Lab::open();
    lab.serve_pxe(&Lab::image("1").join("netboot"));
    lab
}

#[test]
#[ignore = "boots the appliance four times"]
fn a_blank_machine_that_boots_pxe_first_installs_once_and_serves() {
    let lab = lab();
    let mut server = lab.server("SN-1", Netboot::Pxe, vec![lab.disk("TARGET", Bus::Ahci).booting(2)]);
    server.memory_mb = 2048;
    lab.offer("default", &lab.config("hostname = 'wrong'"));
    lab.offer(&Lab::mac(1), &lab.config("hostname = 'first'\n[install]\ndisk.serial = 'TARGET'"));
    server.power_on();
    server.expect("installed on /dev/sda");
    let host = server.login(&lab.key);
    let receipt = host.assert_serves();
    let status = host.status();
    assert_eq!([&status["hostname"], &status["booted_from"], &status["data"]], ["first", "/dev/sda", "disk"]);
    assert_contains(&host.run(&["host", "logs", "-n", "9999"]), "panic=10");
    assert!(std::net::TcpStream::connect((&host.url["https://".len()..], 22)).is_err(), "SSH is on");
    assert_contains(&lab.log("dhcp"), &Lab::mac(1));
    assert_eq!(host.templates(), ALL_TEMPLATES);

    // A key that came unsigned from the network gets no more than that file could have asked for.
    lab.offer("ssh", &lab.config_with_ssh("hostname = 'first'"));
    host.refused(&["host", "config", "../configs/ssh.toml"], "must be signed");
    lab.sign("ssh");
    host.run(&["host", "config", "../configs/ssh.toml"]);
    assert_eq!(lab.ssh(&host, "hostname"), "first");

    server.skip_console();
    host.run(&["host", "reboot", "--no-wait"]);
    server.expect("already installed on /dev/sda");
    assert_eq!(server.login(&lab.key).fingerprint, host.fingerprint);
    assert_eq!(
        host.api().get(&format!("/v1/sandboxes/{}/receipt", receipt["id"].as_str().unwrap())).expect(200),
        receipt
    );
}

#[test]
#[ignore = "boots the appliance"]
fn a_second_machine_gets_its_own_configuration_by_ipxe_and_runs_from_memory() {
    let mut lab = Lab::open();
    let files = Lab::image("1").join("netboot");
    let ipxe = tool_file("usr/lib/ipxe/snponly.efi");
    lab.sh(&format!("mkdir files; ln -s {files:?}/* files; cp {ipxe:?} files/ipxe.efi"));
    lab.serve_pxe(&lab.path("files"));
    let mut server = lab.server("SN 2", Netboot::Pxe, Vec::new());
    lab.offer("default", &lab.config("hostname = 'wrong'"));
    lab.offer(&Lab::mac(9), &lab.config("hostname = 'wrong'"));
    lab.offer("SN 2", &lab.config_with_ssh("hostname = 'second'"));
    lab.sign("SN 2");

    server.power_on();
    let host = server.login(&lab.key);
    let status = host.status();
    assert_eq!([&status["hostname"], &status["booted_from"], &status["data"]], ["second", "network", "memory"]);
    assert_contains(&lab.log("pxe"), "GET boot.ipxe");
    let arguments = lab.ssh(&host, "cat /proc/cmdline");
    assert_contains(&arguments, "panic=10");
    assert_contains(&arguments, &format!("mayfly.files-url=http://{}:8069/", Lab::ADDRESS));
    assert_eq!(host.templates(), ALL_TEMPLATES);
    host.assert_serves();
    let outside = json!({"name": "db", "destroy": {"url": "http://203.0.113.80/"}});
    host.api().create(json!({})).post("/resources", outside).refused(400, "unsupported", "in memory");
    host.refused(&["host", "update", "--no-reboot", host.file("bundle", "")], "not installed");
}

#[test]
#[ignore = "boots the appliance three times"]
fn by_http_boot_only_a_signed_configuration_wipes_a_disk_and_the_data_disk_lasts() {
    let lab = lab();
    let disk = lab.disk("DATA", Bus::VirtioScsi);
    lab.sh("mkfs.vfat DATA.raw");
    let before = disk.last_written();
    let mut server = lab.server("SN-3", Netboot::Http, vec![disk.clone()]);
    server.virtualization = false;
    lab.offer("SN-3", &lab.config("[data]\ndisk.serial = 'DATA'\nwipe = true"));
    server.power_on();
    server.expect("it sets `data.wipe`, so it must be signed");
    server.login(&lab.key).refused(&["ls"], "key");
    assert_contains(&lab.log("pxe"), "GET netboot.efi");
    assert_eq!(disk.last_written(), before);

    lab.sign("SN-3");
    let mut boot = || {
        server.power_cut();
        server.power_on();
        server.login(&lab.key)
    };
    let first = boot();
    let made = first.run(&["key", "create"]);
    let second = boot();
    assert_eq!(second.status()["data"], "disk");
    assert_eq!(second.fingerprint, first.fingerprint);
    second.run(&["host", "ca", "--api-key", &made]);
}

/// Boots a machine that cannot run guests, and gives the line in which it says where its root came from.
fn origin_of_root(lab: &Lab) -> String {
    let mut server = lab.server("SN-4", Netboot::Pxe, Vec::new());
    server.virtualization = false;
    server.power_on();
    let origin = server.expect("Mayfly is fetching its root from ");
    let status = server.login(&lab.key).status();
    assert_eq!(status["hostname"], "own", "{status}");
    assert_eq!(status["problems"].as_array().unwrap().len(), 1, "only KVM should be missing: {status}");
    origin
}

/// Puts the configuration where the operator's own web server has it.
fn offer_by_mac(lab: &mut Lab) {
    lab.offer(&Lab::mac(1).replace(':', "-"), &lab.config("hostname = 'own'"));
    lab.serve_http(".");
}

#[test]
#[ignore = "boots the appliance"]
fn the_operators_own_dnsmasq_serves_it_by_tftp_alone() {
    let mut lab = Lab::with_dhcp_options(&format!(
        "dhcp-vendorclass=set:pxe,PXEClient
         dhcp-vendorclass=set:mayfly,Mayfly
         enable-tftp
         tftp-root={}
         dhcp-boot=tag:pxe,netboot/netboot.efi
         dhcp-option-force=tag:mayfly,60,Mayfly
         dhcp-boot=tag:mayfly,http://{}/configs/{{mac}}.toml",
        Lab::image("2").display(),
        Lab::ADDRESS
    ));
    offer_by_mac(&mut lab);
    assert_eq!(origin_of_root(&lab), "tftp://10.77.0.2/netboot/");
}

#[test]
#[ignore = "boots the appliance"]
fn the_operators_own_ipxe_script_needs_no_new_argument() {
    let mut lab = Lab::with_dhcp_options(&format!(
        "dhcp-userclass=set:ipxe,iPXE
         enable-tftp
         tftp-root={}
         dhcp-boot=tag:!ipxe,snponly.efi
         dhcp-boot=tag:ipxe,http://{}/menu.ipxe",
        tool_file("usr/lib/ipxe").display(),
        Lab::ADDRESS
    ));
    let arguments = "console=tty0 console=ttyS0,115200 quiet panic=10 oops=panic mitigations=off";
    let web = format!("http://{}", Lab::ADDRESS);
    let script =
        format!("#!ipxe\nchain {web}/images/netboot.efi {arguments} mayfly.config-url={web}/configs/{{mac}}.toml\n");
    std::fs::write(lab.path("menu.ipxe"), script).unwrap();
    std::os::unix::fs::symlink(Lab::image("2").join("netboot"), lab.path("images")).unwrap();
    offer_by_mac(&mut lab);
    assert_eq!(origin_of_root(&lab), format!("{web}/images/"));
}

#[test]
#[ignore = "boots the appliance"]
fn the_released_pxe_serve_boots_todays_files() {
    let mut lab = Lab::open();
    lab.serve_pxe_with(&Lab::image("0").join("mayfly"), &Lab::image("2").join("netboot"));
    lab.offer("default", &lab.config("hostname = 'own'"));
    // Its HTTP server has only the kernel.
    assert_eq!(origin_of_root(&lab), format!("tftp://{}/", Lab::ADDRESS));
}
