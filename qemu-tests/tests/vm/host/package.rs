//! Installing Mayfly, and getting rid of it. A package is installed only over a rig's own view of the system.

use std::fs;
use std::path::Path;
use std::process::Command;

use mayfly_qemu_tests::{Internet, Rig, assert_contains, given, program, until};
use serde_json::json;

use crate::support::cli::outcome;

const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const CONFIG: &str = "/etc/mayfly/mayflyd.toml";
const DATA: &str = "/var/lib/mayfly";
const PACKAGES: [&str; 4] =
    ["mayfly", "mayfly-template-containers", "mayfly-template-code-interpreter", "mayfly-template-postgresql"];

/// All that a supervisor could leave in the kernel. A namespace needs a process or a mount to stay.
fn kernel_state(rig: &Rig) -> String {
    // The first search fails whenever a process ends under it.
    rig.sh("grep --no-messages --no-filename --extended-regexp 'qemu|mayfly' /proc/[0-9]*/comm || true
            ip -brief link | cut -d' ' -f1; ip -4 route show table all | sed 's/linkdown //'; nft list ruleset; cat /proc/sys/net/ipv4/ip_forward
            grep nsfs /proc/mounts || [ $? = 1 ]")
}

#[track_caller]
fn assert_gone(rig: &Rig, instance: &str, before: &str) {
    assert_eq!(kernel_state(rig), before);
    assert_eq!(Rig::cgroups_of(instance), Vec::<std::path::PathBuf>::new());
}

#[track_caller]
fn assert_there(rig: &Rig) {
    let state = kernel_state(rig);
    let instance = rig.instance();
    for part in ["qemu", &format!("mf{instance}-"), &format!("table inet mayfly_{instance}")] {
        assert_contains(&state, part);
    }
    assert!(!Rig::cgroups_of(&instance).is_empty());
}

#[track_caller]
fn assert_exit(command: &mut Command, expected: i32, part: &str) {
    let (code, stdout, stderr) = outcome(command);
    assert_eq!(code, expected, "exit {code}: {stdout}{stderr}");
    assert!(format!("{stdout}{stderr}").contains(part), "exit {code}: {stdout}{stderr}");
}

/// Hides the checkout and the programs built from it. `more` names what else to hide: it is a shell word, which may use
/// the variables of scripts/lib.sh.
fn hide_checkout(rig: &Rig, more: &str) {
    let programs = program("mayflyd").with_file_name("");
    rig.sh(&format!(
        r#". {CHECKOUT:?}/scripts/lib.sh
        for path in {more} {programs:?} "$repo"; do [ ! -d "$path" ] || mount -t tmpfs hidden "$path"; done
        [ ! -e "$repo/Cargo.toml" ] && [ ! -e {programs:?}/guest ]"#
    ));
}

/// What is written to the system from now on goes to the scratch directory. This machine's systemd is out of reach.
fn overlay_the_system(rig: &Rig) {
    rig.sh(&format!(
        "for path in /usr /etc /var/lib /var/log /var/cache; do
           layer={:?}/layers$path; mkdir -p $layer/upper $layer/work
           mount -t overlay overlay -o lowerdir=$path,upperdir=$layer/upper,workdir=$layer/work $path
         done
         mount -t tmpfs run /run; rm -rf {DATA} /etc/mayfly",
        rig.scratch
    ));
}

/// Starts the supervisor by a command line, with the rig's name server.
fn serve(rig: &mut Rig, line: &str) {
    let mut words = line.split(' ');
    let mut command = rig.command(words.next().unwrap());
    command.args(words).args(["--dns", Internet::DNS]).env_remove("JOURNAL_STREAM").env_remove("NOTIFY_SOCKET");
    assert!(rig.try_serve_by(command), "the supervisor exited");
}

/// Creates, uses and destroys a sandbox with the CLI at this path.
fn create_exec_and_destroy(rig: &Rig, mayfly: &str) {
    let printed = rig.sh(&format!(
        "export HOME={:?} XDG_CONFIG_HOME=; unset ${{!MAYFLY_@}}
         {mayfly} login <{:?}/admin.key >/dev/null
         id=$({mayfly} create)
         {mayfly} exec $id -- python -c 'print(6 * 7)'
         {mayfly} rm --yes $id; {mayfly} audit",
        rig.scratch, rig.data
    ));
    assert!(printed.starts_with("42\n"), "{printed}");
    assert!(printed.contains("destroyed (requested)"), "{printed}");
}

#[test]
fn dispose_leaves_nothing_after_a_crash_and_says_what_survives() {
    let mut rig = Rig::seeded(&[]);
    let internet = Internet::attach(&rig);
    rig.sh("mount -t tmpfs run /run");
    let before = kernel_state(&rig);
    assert_exit(&mut rig.mayflyd("dispose"), 0, "No supervisor has used");

    rig.serve();
    let plain = rig.create();
    let persistent = rig.api().create(json!({"persistent": true}));
    let record = json!({"name": "record", "destroy": {"url": "http://web.test/record"}});
    persistent.post("/resources", record).expect(201);
    assert_exit(&mut rig.mayflyd("dispose"), 1, "another supervisor is using it");
    rig.kill();
    assert_there(&rig);

    rig.arm("release.vmm", "fail");
    assert_exit(&mut rig.mayflyd("dispose"), 1, &format!("of {}: injected fault", plain.id));
    rig.disarm("release.vmm");
    let instance = rig.instance();
    let note = rig.data.join("outside");
    rig.sh(&format!("ip link add mf{instance}-999 type veth peer name planted"));
    assert_exit(&mut rig.mayflyd("dispose"), 0, "outside this host (1)");
    assert_gone(&rig, &instance, &before);
    assert!(note.exists());
    assert!(internet.requests().is_empty());

    rig.serve();
    assert_eq!(plain.await_receipt()["reason"], "supervisor_stopped");
    assert_eq!(persistent.get("").expect(200)["status"], "hibernated");
    assert_exit(rig.mayflyd("dispose").args(["--stop", "--all"]), 0, "No VM, link, rule or cgroup");
    assert_gone(&rig, &instance, &before);
    assert!(!note.exists());
    assert_eq!(internet.requests().len(), 1);
}

#[test]
#[ignore = "slow: ./dev package-tests runs it"]
fn the_deb_serves_keeps_sandboxes_through_an_upgrade_and_leaves_nothing() {
    let Some(deb) = given("MAYFLY_TEST_DEB") else { return };
    let mut rig = Rig::empty(&[]);
    let internet = Internet::attach(&rig);
    let packages = rig.scratch.join("packages");
    rig.sh(&format!("mkdir {packages:?}; mount --bind {:?} {packages:?}", deb.parent().unwrap()));
    let guest = rig.sh(&format!("ls {:?}", program("guest")));
    overlay_the_system(&rig);
    hide_checkout(&rig, "\"$cache\"");
    let before = kernel_state(&rig);
    // Images for containers have dpkg leave out the documentation.
    let install = format!("dpkg --path-include='/*' --install {packages:?}/mayfly_*.deb");
    let dpkg = |rig: &Rig, action: &str, code, part: &str| {
        assert_exit(rig.command("dpkg").arg(action).args(PACKAGES).env("LC_ALL", "C"), code, part);
    };

    rig.sh(&install);
    assert_eq!(rig.sh(&format!("ls /usr/lib/mayfly/guest; dpkg --verify {}", PACKAGES.join(" "))), guest);
    assert_contains(&rig.sh("zcat /usr/share/man/man1/mayfly-snapshot-create.1.gz"), "SYNOPSIS");
    assert_contains(&rig.sh("zcat /usr/share/man/man1/mayflyd-serve.1.gz"), r"data\-dir");
    assert_contains(&rig.sh("cat /usr/share/bash-completion/completions/mayfly"), "--memory-mb");
    assert_contains(&rig.sh("cat /usr/share/doc/mayfly/copyright"), "Linux 6.");
    match rig.path("/usr/bin/systemd-analyze").exists() {
        true => assert_eq!(rig.sh("systemd-analyze verify --man=no mayflyd.service 2>&1"), ""),
        false => eprintln!("SKIPPED the check of the unit: there is no systemd-analyze"),
    }

    let unit = rig.sh("cat /etc/systemd/system/multi-user.target.wants/mayflyd.service");
    let start = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap();
    rig.data = DATA.into();
    rig.sh(&format!("echo \"dns = ['{}']\" >>{CONFIG}", Internet::DNS));
    serve(&mut rig, start);
    let instance = rig.instance();
    create_exec_and_destroy(&rig, "/usr/bin/mayfly");

    let sandbox = rig.api().create(json!({"ttl_seconds": 3600}));
    let process = sandbox.sh("sleep 3000 >/dev/null 2>&1 & echo $!");
    rig.sh(&install);
    rig.stop();
    serve(&mut rig, start);
    assert_eq!(sandbox.sh("pgrep -x sleep"), process);
    assert_contains(&rig.sh(&format!("cat {CONFIG}")), Internet::DNS);

    // A removal stops the supervisor, and keeps the data. A purge does not forget what is outside.
    let persistent = rig.api().create(json!({"persistent": true}));
    persistent.post("/resources", json!({"name": "record", "destroy": {"url": "http://web.test/record"}})).expect(201);
    persistent.sh("echo kept >/note");
    assert_there(&rig);
    dpkg(&rig, "--remove", 0, "No VM, link, rule or cgroup");
    assert_gone(&rig, &instance, &before);
    until("the supervisor has exited", || rig.has_died());
    rig.kill();
    dpkg(&rig, "--purge", 1, "mayflyd dispose --stop --all");

    rig.sh(&format!("{install}; echo \"dns = ['{}']\" >>{CONFIG}", Internet::DNS));
    serve(&mut rig, start);
    assert_eq!(sandbox.await_receipt()["reason"], "supervisor_stopped");
    assert_eq!(persistent.sh("cat /note"), "kept");
    persistent.destroy();
    assert_eq!(internet.requests().len(), 1);

    rig.create();
    rig.kill();
    assert_there(&rig);
    dpkg(&rig, "--purge", 0, "Purging");
    assert_gone(&rig, &instance, &before);
    assert_eq!(rig.sh(&format!("cd {:?}/layers; find . -ipath './*mayfly*' ! -type c", rig.scratch)), "");
}

#[test]
#[ignore = "slow: ./dev package-tests runs it"]
fn an_install_by_cargo_builds_its_guest_and_serves() {
    let Some(install) = given("MAYFLY_TEST_INSTALL") else { return };
    let mut rig = Rig::empty(&[]);
    let bin = rig.scratch.join("bin");
    let target = rig.scratch.join("target");
    rig.sh(&format!(
        "mkdir {bin:?} {target:?}; cp {install:?}/bin/* {bin:?}; mount --bind {install:?}/target {target:?}"
    ));
    let cache = rig.sh(&format!(". {CHECKOUT:?}/scripts/lib.sh; printf %s \"$cache\""));
    overlay_the_system(&rig);
    hide_checkout(&rig, "\"${CARGO_HOME:-$HOME/.cargo}/git\"");
    let mayflyd = bin.join("mayflyd").display().to_string();

    let start = format!("{mayflyd} serve --data-dir {}", rig.data.display());
    let mut lacking = rig.command("sh");
    assert_exit(lacking.args(["-c", &format!("{start} --dns {}", Internet::DNS)]), 1, "is missing: run `");

    // The rig has no route out, so the kernel, the roots and the crates come from their caches.
    let toolchain = Path::new(env!("CARGO")).with_file_name("");
    let mut build = rig.command(&mayflyd);
    build.arg("build-guest").env("CARGO_NET_OFFLINE", "true").env("CARGO_TARGET_DIR", &target);
    build.env("PATH", format!("{}:{}", toolchain.display(), std::env::var("PATH").unwrap()));
    assert_exit(&mut build, 0, &format!("The guest is in {}/guest", bin.display()));
    let built = rig.sh(&format!("ls -A {bin:?}/guest | xargs"));
    assert_eq!(
        built.trim_end(),
        "base.erofs code-interpreter.erofs containers.erofs docker.erofs initramfs kernel postgresql.erofs"
    );

    rig.sh(&format!("mount -t tmpfs hidden {cache:?}; umount {target:?}"));
    serve(&mut rig, &start);
    create_exec_and_destroy(&rig, bin.join("mayfly").to_str().unwrap());
}

#[test]
fn build_guest_names_a_place_that_it_cannot_use() {
    let scratch = tempfile::tempdir().unwrap();
    let file = scratch.path().join("file");
    let config = scratch.path().join("mayflyd.toml");
    fs::write(&file, "").unwrap();
    fs::write(&config, format!("guest_dir = {:?}", file.join("guest"))).unwrap();
    let cause = format!("cannot build the guest in {}/guest: Not a directory", file.display());
    assert_exit(Command::new(program("mayflyd")).args(["build-guest", "--config"]).arg(config), 1, &cause);
}

#[test]
fn a_sandbox_can_be_saved_after_an_upgrade_has_replaced_its_root() {
    let mut rig = Rig::seeded(&[]);
    let guest = program("guest");
    let scratch = rig.scratch.display().to_string();
    let install_root = |rig: &Rig, padding: &str| {
        rig.sh(&format!(
            "cd {scratch}; ln -sf {guest:?}/{{kernel,initramfs,base.erofs}} .
             install -m 644 base.erofs new; truncate -s +{padding} new; mv new containers.erofs"
        ))
    };
    install_root(&rig, "1M");
    rig.flags = vec!["--guest-dir".into(), scratch.clone()];
    rig.serve();
    let sandbox = rig.api().create(json!({"template": "containers"}));
    install_root(&rig, "2M");
    rig.stop();
    rig.serve();
    rig.api().post("/v1/store/collect", json!({})).expect(200);
    sandbox.hibernate();
    assert_eq!(sandbox.sh("echo awake"), "awake");
    rig.assert_clean();
}
