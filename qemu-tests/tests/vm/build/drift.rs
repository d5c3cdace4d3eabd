//! What a sandbox holds that its template does not.

use std::io::Write;
use std::process::{Command, Stdio};

use mayfly_qemu_tests::{Rig, Sandbox, assert_contains};
use serde_json::json;

use crate::support::cli::mayfly;

/// Runs `mayfly rm` on a terminal, types the answer, and gives what the terminal showed.
fn rm_on_a_terminal(rig: &Rig, sandbox: &Sandbox, answer: &str) -> String {
    let cli = rig.cli(&[]);
    let terminal = nix::pty::openpty(None, None).unwrap();
    let mut keyboard = std::fs::File::from(terminal.master);
    keyboard.write_all(answer.as_bytes()).unwrap();
    let mut rm = Command::new(cli.get_program());
    rm.env_clear().envs(cli.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let output = rm.args(["rm", &sandbox.id]).stdin(Stdio::from(terminal.slave)).output().unwrap();
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn drift_and_uncommitted_work_are_listed_and_rm_asks_before_it_loses_them() {
    let rig = Rig::start(&["--dns-search", "web.test"]);
    let untouched = rig.create();
    let used = rig.create();
    untouched.sh("touch /tmp/file; mkdir -p ~/.cache/tool; cat /etc/passwd");
    assert_eq!(untouched.get("/diff").expect(200), json!({"files": [], "repositories": []}));
    assert_eq!(rm_on_a_terminal(&rig, &untouched, ""), "");
    untouched.get("").expect(404);

    used.sh("echo >>/etc/motd; rm /etc/issue; mkdir -p /opt/tool/bin; echo 12345 | tee /opt/tool/bin/a /opt/tool/b");
    let work = "git init -q app; cd app; echo >a; git add a; git -c user.name=a -c user.email=a@b.test commit -qm a; echo >'new file'";
    assert_eq!(used.exec(json!({"cmd": work, "user": "user"}))["exit_code"], 0);
    let fork = used.fork();
    let drift = fork.get("/diff").expect(200);
    let files = drift["files"].as_array().unwrap();
    let changes: Vec<_> =
        files.iter().map(|file| format!("{} {}", file["change"], file["path"]).replace('"', "")).collect();
    assert_eq!(changes, ["deleted /etc/issue", "changed /etc/motd", "added /home/user/app", "added /opt/tool"]);
    assert_eq!(files[3]["files"], 2);
    assert_eq!(files[3]["size"], 12);
    let repository =
        json!({"path": "/home/user/app", "uncommitted": ["?? \"new file\""], "unpushed": 1, "error": null});
    assert_eq!(drift["repositories"], json!([repository]));
    assert_contains(&mayfly(&rig, &["diff", &used.id]), "1 uncommitted, 1 unpushed");

    assert_contains(&rm_on_a_terminal(&rig, &used, "n\n"), "/opt/tool/");
    used.hibernate();
    assert_contains(&rm_on_a_terminal(&rig, &used, "y\n"), "may hold work");
    mayfly(&rig, &["rm", &fork.id]);
    rig.assert_no_machines();
}
