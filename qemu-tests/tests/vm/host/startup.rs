//! Starting and stopping the supervisor.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use mayfly_qemu_tests::{Rig, assert_contains};
use serde_json::json;

#[test]
fn an_empty_directory_is_enough_and_a_stop_leaves_nothing() {
    let mut rig = Rig::empty(&["--on-stop", "destroy"]);
    rig.serve();
    assert_eq!(fs::metadata(rig.data.join("admin.key")).unwrap().permissions().mode() & 0o777, 0o600);
    let first = rig.create();
    let second = rig.create();
    assert_eq!(json!([first.created["boot_mode"], second.created["boot_mode"]]), json!(["bake", "snapshot"]));
    let holders = rig.sh(&format!("grep -rlF {} {}", rig.api().key, rig.data.display()));
    assert_eq!(holders.trim(), rig.data.join("admin.key").to_str().unwrap());

    rig.stop();
    assert!(rig.vmms().is_empty());
    assert_eq!(rig.sh("nft list ruleset; ip -brief link | grep -v '^lo ' | cat || [ $? = 1 ]"), "");
    rig.serve();
    assert_eq!(first.get("/receipt").expect(200)["reason"], "supervisor_stopped");
    assert_eq!(rig.create().created["boot_mode"], "snapshot");
}

#[test]
fn auto_uses_kvm_only_if_it_boots_a_guest_and_kvm_never_falls_back() {
    let mut rig = Rig::seeded(&["--accelerator", "kvm", "--kvm-probe-seconds", "5"]);
    let kvm_works = rig.try_serve();
    if kvm_works {
        assert_eq!(rig.api().get("/readyz").expect(200)["accelerator"], "kvm");
        rig.stop();
    } else {
        assert_contains(&rig.log(), "`accelerator` is `kvm`");
        assert!(rig.vmms().is_empty());
    }

    // This device opens, and is not KVM.
    rig.sh("[ ! -e /dev/kvm ] || mount --bind /dev/null /dev/kvm");
    assert!(!rig.try_serve());
    assert_eq!(rig.log().contains("trying KVM again"), fs::exists("/dev/kvm").unwrap());
    rig.flags.clear();
    rig.serve();
    let ready = rig.api_with("").get("/readyz").expect(200);
    assert_eq!(ready["accelerator"], "tcg");
    assert_contains(&ready["fallback"].as_str().unwrap().to_lowercase(), "kvm");
    assert_contains(&rig.log(), "falling back to software emulation");
    assert_contains(&String::from_utf8(rig.cli(&["doctor"]).output().unwrap().stdout).unwrap(), "software emulation");
    rig.assert_no_machines();
    rig.assert_clean();
}

#[test]
fn a_setting_that_cannot_work_is_refused_by_name() {
    let mut rig = Rig::seeded(&[]);
    rig.sh("ip route add blackhole 10.44.3.0/24");
    let file = rig.scratch.join("mayfly.toml");
    fs::write(&file, "max_bakes = 2\nlisten_on = 'x'\n").unwrap();
    for (flags, cause) in [
        (["--slot-range", "10.44.0.0/16"], "overlaps this host's route to 10.44.3.0/24"),
        (["--config", file.to_str().unwrap()], "line 2: `listen_on`: unknown key"),
        (["--guest-dir", "/nowhere"], "/nowhere/kernel"),
        (["--qemu", "/bin/true"], "needs QEMU 8.2"),
        (["--template-alias", "a=absent"], "absent"),
    ] {
        rig.flags = flags.map(str::to_owned).into();
        assert!(!rig.try_serve());
        assert_contains(rig.log().lines().last().unwrap(), cause);
        assert_eq!(rig.sh("nft list ruleset"), "");
    }
}

#[test]
fn a_damaged_bake_is_never_run() {
    let mut rig = Rig::seeded(&[]);
    let ledger = rusqlite::Connection::open(rig.data.join("ledger.db")).unwrap();
    let memory: String = ledger.query_row("SELECT record ->> '$.files[0]' FROM bakes", [], |row| row.get(0)).unwrap();
    drop(ledger);
    let store = rig.data.join("store/system");
    let manifest: serde_json::Value =
        serde_json::from_slice(&fs::read(store.join("manifests").join(&memory)).unwrap()).unwrap();
    let chunk = manifest["chunks"][0][1].as_str().unwrap();
    for path in [store.join("images").join(memory), store.join("chunks").join(chunk)] {
        fs::remove_file(&path).unwrap();
        fs::write(path, "damaged").unwrap();
    }
    rig.serve();
    let sandbox = rig.create();
    assert_eq!(sandbox.created["boot_mode"], "bake");
    assert_eq!(sandbox.sh("echo whole"), "whole");
    assert_contains(&rig.log(), &format!("{chunk} is corrupt"));
}

#[test]
fn two_supervisors_on_one_host_never_see_each_other() {
    let mut rig = Rig::start(&[]);
    let sandbox = rig.create();
    let other = rig.scratch.join("other");
    rig.sh(&format!("mkdir {other:?}; cp -al {}/store {other:?}", rig.data.display()));
    let mut command = rig.command(mayfly_qemu_tests::program("mayflyd"));
    command
        .args(["serve", "--listen", "127.0.0.1:7879", "--dns", "127.0.0.1", "--on-stop", "destroy", "--data-dir"])
        .arg(&other);
    let mut second = command.stderr(std::process::Stdio::null()).spawn().unwrap();
    let cli = |arguments: &[&str]| {
        let key = fs::read_to_string(other.join("admin.key")).unwrap_or_default();
        rig.cli(arguments)
            .env("MAYFLY_URL", "http://127.0.0.1:7879")
            .env("MAYFLY_API_KEY", key)
            .output()
            .unwrap()
            .status
            .success()
    };
    mayfly_qemu_tests::until("the second is ready", || cli(&["ls"]));
    assert!(cli(&["create"]));
    assert!(cli(&["audit"]));
    assert!(!cli(&["rm", &sandbox.id]));
    rig.assert_clean();
    let pid = fs::read_to_string(format!("/proc/{0}/task/{0}/children", second.id())).unwrap();
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid.trim().parse().unwrap()), nix::sys::signal::SIGTERM).unwrap();
    assert!(second.wait().unwrap().success());
    assert_eq!(sandbox.sh("echo untouched"), "untouched");

    // A second supervisor on the same data directory is refused.
    let refused = rig.supervisor_command().args(["--listen", "127.0.0.1:7879"]).output().unwrap();
    assert_contains(&String::from_utf8_lossy(&refused.stderr), "another supervisor is using it");
    assert!(!refused.status.success());
    assert!(!rig.has_died());
    rig.assert_clean();
}
