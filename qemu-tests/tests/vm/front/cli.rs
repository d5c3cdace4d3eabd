//! The command line.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use mayfly_qemu_tests::{Rig, URL, assert_contains};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::support::cli::{mayfly, outcome};

#[test]
fn run_passes_input_output_signals_and_the_exit_code_and_always_destroys() {
    let rig = Rig::start(&[]);
    let bytes: Vec<u8> = (0..3_000_000).map(|number| (number % 251) as u8).collect();
    fs::write(rig.scratch.join("input"), &bytes).unwrap();
    let input = fs::File::open(rig.scratch.join("input")).unwrap();
    let output =
        rig.cli(&["run", "-e", "A=b", "--", "sh", "-c", "cat; echo $A >&2; exit 42"]).stdin(input).output().unwrap();
    assert_eq!(output.status.code(), Some(42));
    assert_eq!(output.stderr[..], b"b\n"[..]);
    assert!(output.stdout == bytes);

    let script = "trap 'echo caught; exit 3' INT; echo ready; sleep 3000 & wait";
    let mut child = rig.cli(&["run", script]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "ready");
    kill(Pid::from_raw(child.id() as i32), Signal::SIGINT).unwrap();
    assert_eq!(lines.next().unwrap(), "caught");
    assert_eq!(child.wait().unwrap().code(), Some(3));

    let mut child = rig.cli(&["run", "yes"]).stdout(Stdio::piped()).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 2]).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(141));

    for (arguments, expected, cause) in [
        (&["run", "--timeout", "1", "sleep", "300"][..], 124, "timeout"),
        (&["run", "absent"], 127, "command not found"),
        (&["run", "--template", "nope", "true"], 125, "nope"),
    ] {
        let (code, _, stderr) = outcome(&mut rig.cli(arguments));
        assert_eq!(code, expected);
        assert_contains(&stderr, cause);
    }
    assert!(rig.api().list("/v1/sandboxes").is_empty());
    rig.assert_no_machines();
}

#[test]
fn a_sandbox_is_created_used_and_removed() {
    let rig = Rig::start(&[]);
    let id = &mayfly(&rig, &["create", "--ttl", "600", "-m", "note=\u{1b}[2Jhi"]);
    assert_contains(&mayfly(&rig, &["ls"]), r"note=\u{1b}[2Jhi");
    assert_eq!(serde_json::from_str::<Value>(&mayfly(&rig, &["ls", "--json"])).unwrap()[0]["ttl_seconds"], 600);
    assert_eq!(mayfly(&rig, &["exec", id, "-u", "user", "-w", "/tmp", "--", "sh", "-c", "id -un; pwd"]), "user\n/tmp");

    let process = &mayfly(&rig, &["exec", "-d", id, "echo up; sleep 3000"]);
    assert_contains(&mayfly(&rig, &["ps", id]), process);
    mayfly(&rig, &["kill", id, process, "-s", "TERM"]);
    assert_eq!(outcome(&mut rig.cli(&["attach", id, process])).0, 143);

    let tree = rig.scratch.join("tree");
    fs::create_dir_all(tree.join("deep er")).unwrap();
    fs::write(tree.join("deep er/run"), "#!/bin/sh\necho ran\n").unwrap();
    fs::set_permissions(tree.join("deep er/run"), fs::Permissions::from_mode(0o755)).unwrap();
    std::os::unix::fs::symlink("deep er/run", tree.join("link")).unwrap();
    mayfly(&rig, &["cp", "tree", &format!("{id}:/srv")]);
    mayfly(&rig, &["cp", "tree/deep er/run", &format!("{id}:/opt/single")]);
    assert_eq!(mayfly(&rig, &["exec", id, "/srv/tree/link; /opt/single"]), "ran\nran");
    mayfly(&rig, &["cp", &format!("{id}:/srv/tree"), "back"]);
    mayfly(&rig, &["cp", &format!("{id}:/opt/single"), "."]);
    rig.sh(&format!("cd {:?}; diff -r --no-dereference tree back; ./single", rig.scratch));
    assert_eq!(mayfly(&rig, &["cp", &format!("{id}:/etc/hostname"), "-"]), *id);
    assert_contains(&outcome(&mut rig.cli(&["cp", &format!("{id}:/absent"), "x"])).2, "/absent");

    let receipt = mayfly(&rig, &["rm", id]);
    assert_contains(&receipt, "destroyed (requested)");
    assert_eq!(mayfly(&rig, &["receipt", id]), receipt);
    assert_contains(&mayfly(&rig, &["receipt", "--since", "1d"]), id);
    assert_contains(&mayfly(&rig, &["audit"]), "Clean");
}

#[test]
fn shell_gives_a_terminal_of_the_same_size() {
    let rig = Rig::start(&[]);
    let size = nix::pty::Winsize { ws_row: 33, ws_col: 111, ws_xpixel: 0, ws_ypixel: 0 };
    let pty = nix::pty::openpty(&size, None).unwrap();
    let mut terminal = fs::File::from(pty.master);
    let mut child = rig.cli(&["shell"]).stdin(pty.slave.try_clone().unwrap()).stdout(pty.slave).spawn().unwrap();
    let mut screen = BufReader::new(terminal.try_clone().unwrap());
    screen.skip_until(b'#').unwrap();
    terminal.write_all(b"stty size; exit 6\r").unwrap();
    assert!(screen.lines().any(|line| line.unwrap().contains("33 111")));
    assert_eq!(child.wait().unwrap().code(), Some(6));
    assert!(rig.api().list("/v1/sandboxes").is_empty());
}

#[test]
fn login_doctor_and_completions_help_a_newcomer() {
    let rig = Rig::start(&[]);
    let bare = |arguments: &[&str]| outcome(rig.cli(arguments).env_remove("MAYFLY_API_KEY").env_remove("MAYFLY_URL"));
    assert_contains(&bare(&["ls"]).2, "mayfly login");
    assert_eq!(bare(&["login", "--api-key", "wrong"]).0, 1);
    assert_eq!(bare(&["login", "--url", URL, "--api-key", &rig.api().key]).0, 0);
    assert_eq!(
        fs::metadata(rig.scratch.join(".config/mayfly/login.toml")).unwrap().permissions().mode() & 0o777,
        0o600
    );
    assert_eq!(bare(&["doctor"]).0, 0);
    // The saved key is for its own URL alone.
    assert_contains(&bare(&["ls", "--url", "http://127.0.0.1:9"]).2, "no API key");
    let (code, report, _) = bare(&["doctor", "--url", "http://127.0.0.1:9"]);
    assert_eq!(code, 1, "{report}");
    assert!(report.contains("cannot reach"), "{report}");
    assert_contains(&bare(&["completions", "bash"]).1, "--memory-mb");
}
