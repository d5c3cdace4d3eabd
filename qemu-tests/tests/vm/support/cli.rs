//! Runs the CLI against a rig.

use std::process::Command;

use mayfly_qemu_tests::{Api, Rig};

#[track_caller]
pub fn mayfly(rig: &Rig, arguments: &[&str]) -> String {
    let (code, stdout, stderr) = outcome(&mut rig.cli(arguments));
    assert_eq!(code, 0, "mayfly {arguments:?}: {stderr}");
    stdout.trim_end().into()
}

/// Runs a command, and gives its exit code, standard output and standard error.
pub fn outcome(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

pub fn new_org(rig: &Rig, name: &str, quota: &[&str]) -> Api {
    mayfly(rig, &[&["org", "create", name], quota].concat());
    rig.api_with(&mayfly(rig, &["key", "create", "--org", name, "--role", "admin"]))
}
