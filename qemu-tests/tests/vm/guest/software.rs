//! Real software on a root like `base`: Chromium, and systemd with its services.

use mayfly_qemu_tests::{Image, Layer, Rig, Sandbox, assert_contains, given, until};
use serde_json::json;

const UNIT: &str = "[Service]
ExecStart=/bin/sh -c 'echo started on $$(hostname); exec python -m http.server 8000'
DynamicUser=yes
[Install]
WantedBy=multi-user.target
";

/// A rig whose `base` has the software, or `None` after saying that the test is skipped.
fn rig_with_software() -> Option<Rig> {
    let root = given("MAYFLY_TEST_SOFTWARE")?;
    let mut rig = Rig::empty(&[]);
    rig.flags = vec!["--guest-dir".into(), rig.guest_dir_with(&root)];
    rig.serve();
    Some(rig)
}

fn await_service(sandbox: &Sandbox) {
    until("the service listens", || sandbox.get("/ports").text.contains("8000"));
}

#[test]
#[ignore = "it needs a root with Chromium: run `./dev guest-tests`"]
fn headless_chromium_renders_in_the_default_size() {
    let Some(rig) = rig_with_software() else { return };
    let sandbox = rig.create();
    sandbox.put_file("path=/page.html", "<p id=sum></p><script>sum.innerText = 6 * 7</script>").expect(200);

    let page = sandbox.sh("chromium-headless-shell --no-sandbox --screenshot=/page.png --dump-dom file:///page.html");

    assert_contains(&page, ">42<");
    assert_eq!(sandbox.sh("head -c 4 /page.png | tail -c 3"), "PNG");
    assert_eq!(sandbox.destroy()["guest"]["oom_kills"], 0);
}

#[test]
#[ignore = "it needs a root with systemd: run `./dev guest-tests`"]
fn a_template_with_systemd_runs_services_through_a_fork_and_a_cold_boot() {
    let Some(rig) = rig_with_software() else { return };
    let Some(busybox) = Layer::busybox() else { return };
    let api = rig.api();
    api.build(json!({"name": "server", "image_ref": "mayfly/base", "systemd": true}), &[]);
    let sandbox = api.create(json!({"template": "server"}));
    assert_eq!(sandbox.sh("cat /proc/1/comm; systemctl --failed --no-legend"), "systemd");
    let process = sandbox.get(&sandbox.spawn(json!({"argv": ["sleep", "3000"]}))).expect(200);
    assert_eq!(sandbox.sh("pgrep -x sleep"), process["pid"].to_string());

    sandbox.put_file("path=/etc/systemd/system/web.service", UNIT).expect(200);
    sandbox.sh("systemctl enable --now web");
    await_service(&sandbox);
    assert_eq!(sandbox.exec(json!({"cmd": "systemctl is-active web", "user": "user"}))["stdout"], "active\n");
    let pid = sandbox.sh("systemctl show --value --property=MainPID web");

    // A command that joins a container must come into its cgroup, or it would escape the limits and the snapshots.
    sandbox.put_file("path=/root.tar", busybox.bytes()).expect(200);
    sandbox.sh("docker import /root.tar busybox && docker run --detach --name idle --cgroupns host busybox sleep 3000");
    assert_contains(&sandbox.sh("docker exec idle cat /proc/self/cgroup"), "/workload/docker/");

    let fork = sandbox.fork();
    assert_eq!(fork.sh("pgrep -x python"), pid);
    fork.sh("systemctl restart web");
    until("the journal has it", || fork.succeeds(&format!("journalctl --boot --unit=web | grep 'on {}'", fork.id)));
    assert_contains(&fork.get("/diff").text, "web.service");

    fork.hibernate();
    fork.post("/wake", json!({"cold": true})).expect(200);
    await_service(&fork);
    fork.spawn(json!({"cmd": "sleep 1; systemctl poweroff"}));
    assert_eq!(fork.await_receipt()["reason"], "guest_powered_off");
}

#[test]
#[ignore = "it runs a build under emulation: run `./dev guest-tests`"]
fn a_build_that_asks_for_systemd_in_an_image_without_it_says_so() {
    let Some(busybox) = Layer::busybox() else { return };
    let rig = Rig::start(&[]);
    let image = Image::new(json!({}), vec![busybox.bytes()]).archive("small:1");
    let request = json!({"name": "server", "systemd": true});
    rig.api().fail_to_build(request, &[("/image", &image)], "the image has no systemd");
}
