//! The configuration, the console, and certificates.

use std::io::Read;
use std::net::TcpListener;

use mayfly_qemu_tests::appliance::{Bus, Lab, Login, Netboot};
use mayfly_qemu_tests::{Api, assert_contains, eventually, succeeded, until};

#[test]
#[ignore = "boots the appliance twice"]
fn with_no_kvm_a_bad_file_and_a_wrong_clock_the_console_is_the_way_in() {
    let lab = Lab::open();
    let disk = lab.medium("DISK", Bus::Virtio);
    let drive = lab.config_drive("hostname = 'a'\n\nhostnme = 'b'");
    let before = disk.last_written();
    let mut server = lab.server("one", Netboot::Never, vec![disk.clone(), drive]);
    server.virtualization = false;
    server.memory_mb = 8192;
    server.add("-rtc", "base=2033-02-03");
    server.power_on();
    server.expect("line 3 (hostnme = 'b'): unknown field");
    let mut host = server.login("");
    assert_contains(&server.fact("Guests"), "NO KVM: the processor's virtualization");
    assert_contains(&server.fact("Clock"), "2033-02-03");
    host.key = server.fact("Key");
    assert_eq!(disk.last_written(), before);

    // The console's key works once, and the fingerprint is kept.
    let unpinned = host.bare_cli(&["login", "--api-key", &host.key]).output().unwrap();
    assert!(!unpinned.status.success());
    assert!(String::from_utf8_lossy(&unpinned.stderr).contains(&host.fingerprint));
    succeeded(&mut host.cli(&["login"]));
    assert_contains(&succeeded(&mut host.bare_cli(&["host", "status"])), "NO KVM");
    host.refused(&["host", "status"], "revoked");
    server.type_line("reset-key");
    host.key = server.fact("Key");
    host.refused(&["run", "true"], "no sandbox can run");
    assert!(!host.run(&["host", "logs", "-n", "99999"]).contains(&host.key));

    let api = host.api();
    let bad = serde_json::json!({"toml": "[[network.link]]\nports = ['absent0']"});
    api.send("PUT", "/v1/host/config", bad).refused(400, "invalid_request", "no port absent0");
    server.skip_console();
    host.run(&["host", "config", host.file("config.toml", &lab.config("[supervisor]\naccelerator = 'auto'"))]);
    server.power_cut();
    server.disks.pop();
    server.power_on();
    server.expect("  State     trying a sandbox");
    let host = Login { fingerprint: server.fact("TLS"), key: lab.key.clone(), ..host };
    assert_contains(&server.fact("Guests"), "EMULATED");
    assert_eq!(host.api().get("/readyz").expect(200)["accelerator"], "tcg");
}

#[test]
#[ignore = "boots the appliance"]
fn a_bond_a_vlan_a_certificate_and_journal_forwarding_take_effect_without_a_reboot() {
    let lab = Lab::open();
    let mut server = lab.server("one", Netboot::Never, vec![lab.medium("DISK", Bus::Virtio)]);
    lab.connect(&mut server, Netboot::Never);
    server.virtualization = false;
    server.configure(&lab.config(""));
    server.power_on();
    let first = server.login(&lab.key);
    let boot = first.status()["boot_id"].clone();

    lab.sh("new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2'
         $new -subj /CN=authority -keyout ca.key -out ca.pem
         $new -subj /CN=server -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
           -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:10.77.0.7");
    let [authority, certificate, key] = ["ca", "cert", "key"].map(|name| lab.sh(&format!("cat {name}.pem")));
    let receiver = TcpListener::bind((Lab::ADDRESS, 19532)).unwrap();
    let link = format!("[[network.link]]\nports = [{:?}, {:?}]\nbond = 'active-backup'", Lab::mac(1), Lab::mac(2));
    let config = lab.config_with_ssh(&format!(
        "[network]\ndns = ['10.77.0.53']\nntp = ['10.77.0.1']
         {link}\naddresses = ['10.77.0.7/24']\ngateways = ['10.77.0.1']
         {link}\nvlan = 40\naddresses = ['10.40.0.7/24']
         [tls]\ncert = {certificate:?}\nkey = {key:?}\n[journal]\nforward_to = 'http://10.77.0.1:19532'"
    ));
    first.run(&["host", "config", first.file("config.toml", &config)]);

    let api = Api::at("https://10.77.0.7", &lab.key, Some(authority.as_bytes()));
    let status = eventually("it has the address and the certificate", || api.try_get("/v1/host").ok_or("it has not"))
        .expect(200);
    assert_eq!(status["boot_id"], boot);
    let shown = api.get("/v1/host/config").text;
    assert!(shown.contains("HIDDEN"), "{shown}");
    assert!(!shown.contains("PRIVATE KEY"), "{shown}");
    let host = Login { url: "https://10.77.0.7".into(), ..first };
    let facts = lab.ssh(&host, "ip -details address; ip route; cat /etc/resolv.conf; resolvectl dns; systemd-analyze cat-config systemd/timesyncd.conf");
    for fact in ["vlan protocol 802.1Q id 40", "10.40.0.7/24", "default via 10.77.0.1", "10.77.0.53", "NTP=10.77.0.1"] {
        assert_contains(&facts, fact);
    }
    for (down, up) in [(1, 2), (2, 1)] {
        server.monitor(&format!("set_link nic{up} on\nset_link nic{down} off"));
        until("the other port carries the traffic", || api.try_get("/v1/host").is_some());
    }

    receiver.set_nonblocking(true).unwrap();
    let mut upload = eventually("the journal is forwarded", || receiver.accept()).0;
    let mut seen = Vec::new();
    upload.set_read_timeout(Some(mayfly_qemu_tests::TIMEOUT)).unwrap();
    (&mut upload).take(4096).read_to_end(&mut seen).unwrap();
    assert_contains(&String::from_utf8_lossy(&seen), "MESSAGE=");
}
