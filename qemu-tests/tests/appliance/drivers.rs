//! What every VMM's driver must do, on the appliance's KVM. Pools are on, as they are by default.

use std::collections::BTreeSet;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use mayfly_qemu_tests::appliance::{Bus, Lab, Login, Netboot};
use mayfly_qemu_tests::{Api, Sandbox, assert_contains, given, guest_endings, in_parallel, until};
use serde_json::{Value, json};

struct Host {
    lab: Lab,
    login: Login,
    api: Api,
    vmm: &'static str,
}

impl Host {
    fn create(&self) -> Sandbox {
        self.api.create(json!({"ttl_seconds": 3600}))
    }

    fn ssh(&self, script: &str) -> String {
        self.lab.ssh(&self.login, script)
    }

    /// Creates a sandbox, and gives it with the pid of its VMM, which is the only one once the pools are empty.
    fn lone_vmm(&self) -> (Sandbox, String) {
        let sandbox = self.create();
        self.login.run(&["drain", "on"]);
        until("no spare is left", || self.ssh(&format!("pgrep -c {} || [ $? = 1 ]", self.vmm)) == "1");
        let pid = self.ssh(&format!("pgrep {}", self.vmm));
        self.login.run(&["drain", "off"]);
        (sandbox, pid)
    }
}

fn lifecycle(host: &Host) {
    let script = "head -c 16 /dev/urandom | base64; cat /proc/sys/kernel/random/boot_id /etc/machine-id; hostname";
    let api = &host.api;
    let clones = in_parallel(3, 3, |_| api.create(json!({"ttl_seconds": 3600})));
    let lines: Vec<_> = clones.iter().map(|clone| clone.sh(script)).collect();
    assert_eq!(lines.iter().flat_map(|output| output.lines()).collect::<BTreeSet<_>>().len(), 12, "{lines:?}");
    let sandbox = &clones[0];
    let content = "0123456789abcde\n".repeat(1 << 17);
    sandbox.put_file("path=/file", content.clone()).expect(200);
    assert!(sandbox.get("/fs?path=/file").text == content);
    assert!(!clones[1].succeeds("test -e /file"));
    // A program that reached guest-init's control port would take the channel from the host.
    let dial = "import socket; s = socket.socket(socket.AF_VSOCK); assert s.connect_ex((1, 1)) or not s.recv(1)";
    sandbox.sh(&format!("timeout 100 python -c '{dial}'"));
    sandbox.sh("echo greetings >/dev/console");
    until("the console has it", || sandbox.get("/logs").text.contains("greetings"));

    sandbox.start_counter("/log");
    for count in 1..=2 {
        sandbox.post("/pause", Value::Null).expect(204);
        sandbox.post("/exec", json!({"cmd": "true"})).refused(409, "conflict", "is paused");
        if count == 2 {
            host.ssh("systemctl restart mayflyd");
        }
        sandbox.post("/resume", Value::Null).expect(204);
        assert_eq!(sandbox.count(), count);
    }
    assert_eq!(clones[1].sh("hostname"), clones[1].id);

    until("a create is served by a spare", || {
        let spares = host.api.get("/v1/audit").expect(200)["pooled"].to_string();
        spares.contains(host.create().destroy()["resources"][4]["name"].as_str().unwrap().rsplit('/').next().unwrap())
    });
}

fn network(host: &Host) {
    let listener = std::net::TcpListener::bind((Lab::ADDRESS, 0)).unwrap();
    let fetch =
        format!("bash -c 'timeout 10 cat </dev/tcp/{}/{}'", Lab::ADDRESS, listener.local_addr().unwrap().port());
    std::thread::spawn(move || {
        for peer in listener.incoming() {
            peer.unwrap().write_all(b"reached").unwrap();
        }
    });
    let open = host.api.create(json!({"network": {"egress": "allow", "allow": [Lab::ADDRESS]}}));
    assert_eq!(open.sh(&fetch), "reached");
    assert_eq!(open.fork().sh(&fetch), "reached");
    assert!(open.destroy()["usage"]["egress_bytes"].as_u64() > Some(0));
}

fn snapshots(host: &Host) {
    let source = host.create();
    source.start_counter("/log");
    let sum = source.sh("head -c 10M /dev/urandom | tee /data | cksum");
    let mut output = source.stream(json!({"cmd": "echo before; until [ -e /stop ]; do sleep 1; done; echo after"}));
    output.until_output("before\n");
    assert_eq!(source.count(), 1);
    let parent = source.post("/snapshots", Value::Null).expect(201);
    assert!(parent["size_bytes"].as_u64() < Some(30 << 20), "{parent}");
    let parent = parent["id"].as_str().unwrap();
    let fork = source.fork();
    assert_eq!([source.count(), source.count(), fork.count()], [2, 3, 2]);
    source.sh("touch /stop");
    assert_eq!(output.finish().0, "after\n");
    assert_eq!(source.destroy()["kept"][0]["name"], parent);

    let clone = host.api.restore(parent);
    host.api.delete(&format!("/v1/snapshots/{parent}")).expect(204);
    assert_eq!(clone.count(), 2);
    for count in 3..=4 {
        clone.hibernate();
        assert_eq!(clone.count(), count);
    }
    let child = clone.snapshot();
    let grandchild = host.api.restore(&child);
    assert_eq!(grandchild.count(), 5);
    assert_eq!(grandchild.sh("cksum </data"), sum);

    // Above 3 GiB, a guest's memory is in two parts.
    let large = host.api.create(json!({"memory_mb": 4096}));
    large.start_counter("/log");
    assert_eq!([large.count(), large.fork().count()], [1, 2]);
    large.destroy();

    // A guest that was booted is saved in another way than one that was restored.
    let booted = host.api.create(json!({"from_snapshot": child, "cold": true, "cpu": 2, "memory_mb": 256}));
    assert_eq!(booted.sh("cksum </data; nproc"), format!("{sum}\n2"));
    booted.start_counter("/other");
    for count in 1..=2 {
        assert_eq!([booted.fork().count(), booted.count()], [count; 2]);
    }
}

fn volumes(host: &Host) {
    let api = &host.api;
    for name in ["db", "reference"] {
        api.create_volume(name, 16);
    }
    let seeder = api.with_volume("reference", false);
    seeder.sh("echo first >/mnt/reference/file");
    assert_eq!(seeder.destroy()["notes"], json!([]));

    let both = json!({"volumes": [{"name": "reference", "read_only": true}, {"name": "db"}], "ttl_seconds": 3600});
    let source = api.create(both);
    let reader = api.with_volume("reference", true);
    api.post("/v1/sandboxes", json!({"volumes": [{"name": "db"}]})).refused(409, "conflict", "one writer");
    // The host refuses the write, whatever the guest thinks of its drive.
    let drive = reader.sh("findmnt --noheadings --output SOURCE /mnt/reference");
    assert!(
        !reader.succeeds(&format!("blockdev --setrw {drive}; dd if=/dev/zero of={drive} bs=4k count=9 oflag=direct"))
    );
    reader.destroy();

    source.start_counter("/mnt/db/log");
    source.count();
    let fork = source.fork();
    assert_eq!([fork.count(), fork.count(), source.count()], [2, 3, 2]);
    assert!(!source.succeeds("fallocate -l 100M /mnt/db/large || ! rm /mnt/db/large"));
    source.hibernate();
    api.send("PATCH", "/v1/volumes/db", json!({"size_mb": 300})).expect(200);
    assert_eq!(source.count(), 3);
    assert!(source.succeeds("fallocate -l 100M /mnt/db/large"));
    assert_eq!([&source, &fork].map(|one| one.sh("cat /mnt/reference/file")), ["first"; 2]);
    source.destroy();
    assert_eq!(api.with_volume("db", true).sh("tail -n 1 /mnt/db/log"), "3");
}

fn disposal(host: &Host) {
    let (sandbox, pid) = host.lone_vmm();
    let status = host.ssh(&format!("grep -E '^(Uid|CapEff|CapBnd|NoNewPrivs)' /proc/{pid}/status | cut -f 2"));
    let (uid, powers) = status.split_once('\n').unwrap();
    assert_ne!(uid, "0", "{status}");
    assert_eq!(powers, "0000000000000000\n0000000000000000\n1", "{status}");
    assert_eq!(host.ssh(&format!("ls /proc/{pid}/root/var 2>&- || echo absent")), "absent");
    let receipt = sandbox.destroy();
    let resources = receipt["resources"].as_array().unwrap();
    assert_eq!(resources.len(), 5, "{receipt}");
    assert!(resources.iter().all(|one| one["outcome"] == "released"), "{receipt}");
    assert_eq!(host.ssh(&format!("test -e /proc/{pid} || echo gone")), "gone");

    let (sandbox, pid) = host.lone_vmm();
    host.ssh(&format!("kill -KILL {pid}"));
    assert_eq!(sandbox.await_receipt()["reason"], "vmm_died");
    for (script, reason) in guest_endings() {
        let sandbox = host.create();
        sandbox.post("/exec", json!({"cmd": script}));
        assert_eq!(sandbox.await_receipt()["reason"], reason);
    }
}

/// Holds a driver to every check. Each runs even if one before it has failed, since a boot takes minutes.
fn conforms(vmm: &'static str, more: fn(&Host)) {
    let lab = Lab::open();
    let mut server = lab.server("one", Netboot::Never, vec![lab.medium("DISK", Bus::Virtio)]);
    server.processors = 2;
    server.memory_mb = 8192;
    // With room for one bake, the other templates are not baked ahead, and every VMM is the test's own.
    let settings = format!("vmm = '{vmm}'\nmax_bakes = 1\nallow_guest_egress = ['{}/32']", Lab::ADDRESS);
    server.configure(&lab.config_with_ssh(&format!("[supervisor]\n{settings}")));
    server.power_on();
    let login = server.login(&lab.key);
    let host = Host { api: login.api(), lab, login, vmm };
    assert_eq!(host.api.get("/readyz").expect(200)["accelerator"], "kvm");

    let has_failed = |part: &&fn(&Host)| {
        let outcome = catch_unwind(AssertUnwindSafe(|| part(&host)));
        for left in host.api.list("/v1/sandboxes") {
            host.api.sandbox(left).destroy();
        }
        outcome.is_err()
    };
    let failures = [lifecycle, network, snapshots, volumes, disposal, more].iter().filter(has_failed).count();
    assert_eq!(failures, 0, "{}", host.login.run(&["host", "logs"]));

    host.login.run(&["drain", "on"]);
    let left = format!(
        "pgrep {vmm}; systemctl list-units --all --no-legend 'mayfly-*.scope'; ls /var/lib/mayfly/supervisor/machines"
    );
    until("no machine is left", || host.ssh(&left).is_empty());
    assert_contains(&host.login.run(&["audit"]), "Clean");
}

fn five_readers(host: &Host) -> mayfly_qemu_tests::Reply {
    let reader = |number| json!({"name": host.api.create_volume(&format!("r{number}"), 16)["name"], "read_only": true});
    host.api.post("/v1/sandboxes", json!({"volumes": (0..5).map(reader).collect::<Value>()}))
}

#[test]
#[ignore = "boots the appliance"]
fn qemu_conforms() {
    conforms("qemu", |host| {
        five_readers(host).expect(201);
    });
}

#[test]
#[ignore = "boots the appliance"]
fn firecracker_conforms_and_refuses_what_it_cannot_do() {
    if given("MAYFLY_TEST_FIRECRACKER").is_some() {
        conforms("firecracker", |host| five_readers(host).refused(400, "unsupported", "Firecracker"));
    }
}
