//! Runs the CLI against a rig.

use std::process::{Command, Stdio};

use mayfly_qemu_tests::{Api, Rig, Sandbox};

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

pub fn new_person(rig: &Rig, name: &str, flags: &[&str]) -> Api {
    mayfly(rig, &[&["people", "add", name], flags].concat());
    rig.api_with(&mayfly(rig, &["key", "create", "--person", name]))
}

/// A command that runs a script with the CLI's variables, in the CLI's directory. The script has the CLI as `$0`.
pub fn at_home(rig: &Rig, script: &str) -> Command {
    let cli = rig.cli(&[]);
    let mut bash = Command::new("bash");
    bash.env_clear().envs(cli.get_envs().filter_map(|(name, value)| Some((name, value?)))).env("PATH", "/usr/bin:/bin");
    bash.current_dir(&rig.scratch).stdin(Stdio::null()).args(["-euo", "pipefail", "-c", script]).arg(cli.get_program());
    bash
}

/// Runs `mayfly up`, and gives the environment and the log.
#[track_caller]
pub fn up(rig: &Rig, arguments: &[&str]) -> (Sandbox, String) {
    let (code, printed, log) = outcome(&mut rig.cli(&[&["--json", "up"], arguments].concat()));
    eprintln!("{log}");
    assert_eq!(code, 0);
    (rig.api().sandbox(serde_json::from_str(&printed).unwrap()), log)
}
