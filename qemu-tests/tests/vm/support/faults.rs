//! Makes a supervisor crash or find strays, and checks what it holds afterwards.

use std::process::Stdio;

use mayfly_qemu_tests::{Rig, Sandbox, until};

use crate::support::json::column;

/// The steps that one run of `operation` passes through, found by watching it.
pub fn steps_of<T>(rig: &Rig, operation: impl FnOnce() -> T) -> Vec<String> {
    let before = rig.steps().len();
    operation();
    let mut steps = rig.steps().split_off(before);
    // Timers run these beside any operation.
    steps.retain(|step| {
        ![".usage", ".activity", ".expiry", ".reserve"].iter().any(|background| step.ends_with(background))
    });
    steps
}

/// Plants a VMM, a directory, a slot and a cgroup that look like the rig's own. Gives the VMM's helper.
pub fn plant_strays(rig: &Rig) -> std::process::Child {
    let instance = rig.instance();
    let data = rig.data.display();
    rig.sh(&format!(
        "mkdir {data}/machines/mstray; ip link add mf{instance}-0ff0 type veth peer name strayend
         cd /sys/fs/cgroup; [ -e cgroup.procs ] || cd memory; mkdir mayfly-{instance}-mstray"
    ));
    let mut vmm = rig.command("qemu-system-x86_64");
    vmm.args(["-name", &format!("mayfly-{instance}-mstray"), "-machine", "none", "-nodefaults", "-display", "none"]);
    vmm.stderr(Stdio::null()).spawn().unwrap()
}

/// Arms a crash at the last of these steps. If that step also comes earlier, it is let through then.
pub fn arm_crash(rig: &Rig, steps: &[String]) {
    let (step, before) = steps.split_last().unwrap();
    rig.arm(step, &format!("{}crash", "pass ".repeat(before.iter().filter(|other| *other == step).count())));
}

/// Waits until the host has exactly these sandboxes, by the product's account and by the kernel's.
#[track_caller]
pub fn assert_holds_only(rig: &Rig, sandboxes: &[&Sandbox]) {
    let expected: Vec<_> = sandboxes.iter().map(|sandbox| sandbox.id.clone()).collect();
    until("all else is disposed of", || column(&rig.api().get("/v1/sandboxes").expect(200), "id") == expected);
    rig.assert_clean();
    let census = rig.census();
    let directories = census.files.iter().filter(|path| path.parent() == Some("machines".as_ref()));
    let leased = census.links.iter().filter(|link| !link.ends_with("null"));
    let cgroups: std::collections::BTreeSet<_> = census.cgroups.iter().map(|path| path.file_name()).collect();
    assert_eq!(
        [rig.vmms().len(), directories.count(), leased.count(), cgroups.len()],
        [sandboxes.len(); 4],
        "{census:?}"
    );
}
