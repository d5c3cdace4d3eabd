//! A warm pool beside podman, on the same root. The container has no network, which spares it the making of one.

use std::process::Command;

use anyhow::Result;
use mayfly_qemu_tests::{Rig, program, succeeded};
use serde_json::json;

use crate::{Table, await_spares, serving, timed};

const RUN: [&str; 5] = ["run", "--rm", "--network=none", "--ulimit=host", "--pull=never"];

/// Its files are in the rig's scratch directory, and its cgroups are named so that the rig removes them.
struct Podman<'a>(&'a Rig);

impl Podman<'_> {
    fn command(&self) -> Command {
        let mut podman = self.0.command("podman");
        podman.args(["--runtime=runc", "--cgroup-manager=cgroupfs", "--events-backend=none"]);
        podman.args(["root", "runroot", "tmpdir"].map(|name| format!("--{name}={}/{name}", self.0.scratch.display())));
        podman
    }

    fn run(&self, arguments: &[&str]) -> String {
        succeeded(self.command().args(RUN).arg(format!("--cgroup-parent=/peer-{}", self.0.instance())).args(arguments))
    }
}

pub fn report(count: usize) -> Result<()> {
    let rig = serving(&["--pool", "warm", "--pool-size", "1"]);
    let podman = Podman(&rig);
    let root = program("guest").join("base.erofs");
    let scratch = &rig.scratch;
    print!("{}", succeeded(podman.command().arg("--version")));
    rig.sh(&format!("cd {scratch:?}; fsck.erofs --extract=base {root:?}; tar -C base -cf base.tar ."));
    succeeded(podman.command().args(["import", "--quiet"]).arg(scratch.join("base.tar")).arg("base"));
    let container = podman.run(&["--detach", "base", "sleep", "infinity"]);
    let lasting = rig.api().create(json!({"ttl_seconds": 3600}));
    let command = json!({"argv": ["true"]});

    let table = Table::of(count, |table| {
        await_spares(&rig, 1);
        let (sandbox, create) = timed(|| rig.create());
        let (ran, exec) = timed(|| sandbox.exec(command.clone()));
        let (_, destroy) = timed(|| sandbox.destroy());
        assert_eq!(ran["exit_code"], 0);
        let steps = ["create", "first result", "destroy", "whole life"];
        table.add("warm pool", steps, [create, create + exec, destroy, create + exec + destroy]);
        await_spares(&rig, 1);
        table.add("mayfly", ["exec"], [timed(|| lasting.exec(command.clone())).1]);
        let exec = || succeeded(podman.command().args(["exec", container.trim(), "true"]));
        table.add("podman", ["run --rm", "exec"], [timed(|| podman.run(&["base", "true"])).1, timed(exec).1]);
        Ok(())
    })?;
    table.compare("warm pool: whole life", "podman: run --rm");
    table.compare("mayfly: exec", "podman: exec");
    Ok(())
}
