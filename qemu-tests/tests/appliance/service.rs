//! The supervisor as a service, and running the host without a shell.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use mayfly_qemu_tests::appliance::{ALL_TEMPLATES, Bus, Lab, Login, Netboot, Owned};
use mayfly_qemu_tests::{Reply, assert_contains, eventually, program, succeeded, until};
use serde_json::{Value, json};

#[test]
fn a_copied_image_runs_sandboxes_on_kvm_as_units_that_outlive_the_service() {
    let lab = Lab::open();
    let mut server = lab.server("one", Netboot::Never, vec![lab.medium("DISK", Bus::Virtio)]);
    server.processors = 2;
    server.configure(&lab.config_with_ssh("hostname = 'rack-1'\n[supervisor]\npool = 'off'"));
    server.power_on();
    let host = server.login(&lab.key);
    let api = host.api();
    let status = host.status();
    assert_eq!(api.get("/readyz").expect(200)["accelerator"], "kvm");
    assert_eq!(
        [&status["hostname"], &status["data"], &status["problems"]],
        [&json!("rack-1"), &json!("disk"), &json!([])]
    );
    assert_eq!(host.templates(), ALL_TEMPLATES);
    assert!(!server.console().contains("mf_"), "the console shows a key although one is configured");
    assert_eq!(
        lab.ssh(&host, "systemctl is-system-running; command -v apt dpkg; touch /etc/x 2>&- || echo sealed"),
        "running\nsealed"
    );
    let data = "cd /var/lib/mayfly; echo x >a; cp --reflink=always a b; rm a b; df -BG --output=size . | tail -n 1";
    assert!(lab.ssh(&host, data).trim().trim_end_matches('G').parse::<u32>().unwrap() >= 26);

    let sandbox = api.create(json!({"ttl_seconds": 3600}));
    let process = sandbox.sh("sleep 3000 >/dev/null 2>&1 & echo $!");
    let unit = lab.ssh(&host, "systemctl list-units --plain --no-legend 'mayfly-*.scope' | cut -d ' ' -f 1");
    let limits = lab.ssh(&host, &format!("cd /sys/fs/cgroup/mayfly.slice/{unit}; cat cpu.max memory.max pids.max"));
    assert!(!limits.contains("max"), "{limits}");

    let restarts = "systemctl show --value --property=NRestarts mayflyd";
    lab.ssh(&host, "systemctl kill --signal=KILL mayflyd");
    until("it is back", || lab.ssh(&host, restarts) == "1" && host.cli(&["doctor"]).output().unwrap().status.success());
    assert_eq!(sandbox.sh("pgrep -x sleep"), process);
    lab.ssh(&host, "systemctl restart mayflyd");
    assert_eq!(sandbox.sh("pgrep -x sleep"), process);
    assert_contains(&host.run(&["host", "logs", "--sandbox", &sandbox.id]), "adopted");

    until("it is ready", || host.status()["state"] == "ready");
    let instance = lab.ssh(&host, "cat /var/lib/mayfly/supervisor/instance");
    let planted = format!("mayfly-{instance}-planted.service");
    lab.ssh(&host, &format!("systemd-run --unit={planted} sleep 3000; systemd-run --unit=other sleep 3000"));
    let audit = api.get("/v1/audit").expect(200);
    assert_eq!(audit["clean"], false, "{audit}");
    assert_eq!(audit["orphans"][0]["name"], planted, "{audit}");
    assert_eq!(audit["orphans"][0]["kind"], "unit", "{audit}");
    host.run(&["audit", "--repair"]);
    assert_eq!(lab.ssh(&host, &format!("systemctl is-active {planted} other")), "inactive\nactive");

    let receipt = sandbox.destroy();
    let is_the_unit = |one: &Value| one["kind"] == "unit" && one["name"] == unit && one["outcome"] == "released";
    assert!(receipt["resources"].as_array().unwrap().iter().any(is_the_unit), "{receipt}");
    assert_eq!(lab.ssh(&host, "systemctl list-units --all --no-legend 'mayfly-*.scope'"), "");
    assert_contains(&host.run(&["audit"]), "Clean");

    let bundle = host.home.join(host.run(&["host", "support-bundle"]));
    let contents = lab.sh(&format!("tar --zstd -xOf {bundle:?}"));
    assert!(contents.contains(&sandbox.id));
    assert!(!contents.contains(&lab.key));
    assert!(!contents.contains("PRIVATE KEY"));

    let last = api.create(json!({"ttl_seconds": 3600}));
    host.refused(&["host", "reboot"], "would destroy");
    host.run(&["host", "drain"]);
    api.post("/v1/sandboxes", json!({})).refused(503, "host_draining", "maintenance");
    assert_eq!(last.sh("echo served"), "served");
}

#[test]
#[ignore = "boots the appliance, and bakes the interpreter in it"]
fn the_image_has_the_console_and_an_interpreter_for_e2bs_clients() {
    let lab = Lab::open();
    let mut server = lab.server("one", Netboot::Never, vec![lab.medium("DISK", Bus::Virtio)]);
    server.processors = 2;
    server.configure(&lab.config(""));
    server.power_on();
    let api = server.login(&lab.key).api();
    assert_contains(&api.get("/console/").text, "<title>Mayfly");
    assert_contains(&api.get("/console/vendor/xterm.js").text, "Terminal");

    let create = api.request("POST", "/v2/sandboxes").header("X-API-Key", &lab.key);
    let made = create.json(&json!({"templateID": "code-interpreter-v1", "timeout": 3600})).send().unwrap();
    let sandbox = api.sandbox(json!({"id": Reply::read(made).unwrap().expect(201)["sandboxID"]}));
    let run = |code: &str| sandbox.post("/repl/sessions/default/run", json!({"code": code})).expect(200);
    run("import numpy\nnumbers = numpy.arange(4)");
    assert_eq!(run("int(numbers.sum())")["results"][0]["text/plain"], "6");
    assert_eq!(sandbox.destroy()["status"], "destroyed");
}

#[test]
#[ignore = "boots the appliance three times"]
fn a_shutdown_disposes_of_sandboxes_and_a_power_cut_in_a_burst_of_creates_leaves_nothing() {
    let lab = Lab::open();
    let mut server = lab.server("one", Netboot::Never, vec![lab.medium("DISK", Bus::Ahci)]);
    server.configure(&lab.config(""));
    server.power_on();
    let host = server.login(&lab.key);
    let api = host.api();
    let ordered = api.create(json!({"ttl_seconds": 3600}));
    server.monitor("system_powerdown");
    until("it has powered off", || !server.is_on());
    assert!(!server.console().contains("FAILED"), "a unit failed, or a filesystem stayed mounted");
    server.power_cut();
    server.power_on();
    server.login(&lab.key);
    let receipt = ordered.get("/receipt").expect(200);
    assert_eq!([&receipt["status"], &receipt["reason"]], ["destroyed", "host_shutdown"], "{receipt}");

    let first = api.create(json!({"ttl_seconds": 3600}));
    let all_admitted = format!("mayfly_promised_bytes{{resource=\"memory\"}} {}", 7u64 << 29);
    let replies = std::thread::scope(|scope| {
        let creates = [(); 6].map(|()| scope.spawn(|| api.try_send("POST", "/v1/sandboxes", &json!({}))));
        until("all are under way", || api.get("/metrics").text.contains(&all_admitted));
        // By the time that this is answered, they have rows and some of their resources.
        api.get("/v1/audit").expect(200);
        server.power_cut();
        server.power_on();
        creates.map(|create| create.join().unwrap())
    });
    server.login(&lab.key);
    assert!(replies.iter().any(Option::is_none), "the power cut interrupted no create");
    for answered in replies.iter().flatten().map(|reply| api.sandbox(reply.expect(201))).chain([first]) {
        assert_eq!(answered.await_receipt()["reason"], "host_rebooted");
    }
    until("all are closed", || api.list("/v1/sandboxes").is_empty());
    host.assert_serves();
}

#[test]
#[ignore = "boots the appliance"]
fn the_rig_prints_a_url_and_a_key_that_work() {
    let lab = Lab::open();
    let mut rig = Command::new(program("rig"));
    let mut rig = Owned::start(rig.args(["--cpus", "1", "--image"]).arg(Lab::image("1")).stdout(Stdio::piped()));
    let lines = BufReader::new(rig.0.stdout.take().unwrap()).lines().take(3).map(Result::unwrap).collect::<Vec<_>>();
    assert_eq!(
        lab.sh(&format!("set -a\n{}\n{:?} run echo hello </dev/null", lines.join("\n"), program("mayfly"))),
        "hello\n"
    );

    // A wrong fingerprint is no way in.
    let value = |index: usize| lines[index].split_once('=').unwrap().1.to_owned();
    let stranger = Login { url: value(0), key: value(1), fingerprint: "ab".repeat(32), home: lab.path("") };
    stranger.refused(&["ls"], "not the pinned one");
    succeeded(Command::new("kill").args(["-INT", &rig.0.id().to_string()]));
    assert!(eventually("it stops", || rig.0.try_wait().unwrap().ok_or("it runs")).success());
    assert!(!std::path::Path::new(&value(2)).exists());
}
