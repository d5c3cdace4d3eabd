//! Files, terminals and volumes, where they could differ from those of any Linux machine.

use mayfly_qemu_tests::{Rig, assert_contains};
use serde_json::json;

use crate::support::cli::mayfly;

const COMPARE_INODES: &str = "python -c '
import os
os.makedirs(\"/w/d\")
open(\"/etc/passwd\", \"a\").close()
for entry in [*os.scandir(\"/w\"), *os.scandir(\"/etc\")]:
    found = entry.stat(follow_symlinks=False)
    if entry.name not in (\"hostname\", \"machine-id\"):
        assert (entry.inode(), os.stat(\"/\").st_dev) == (found.st_ino, found.st_dev), entry'";

const MAKE_TREE: &str = r#"mkdir -p tree/shut tree/empty; cd tree
echo text >file; ln file shut/same; ln -s absent link; mkfifo pipe; echo odd >$'\xff '"$(printf %0150d 0)"
truncate --size=5M sparse; echo old >old; python3 -c 'import os; os.setxattr("file", "user.tag", b"value")'
chmod 664 file; chmod 750 .; chmod 555 shut
touch --no-dereference --date=2001-02-03T04:05:06.123456789Z * shut/* .; touch --date=1960-01-01 old"#;
const DESCRIBE_TREE: &str = r#"find . \( -type d -printf '%p %m %T@\n' \) -o -printf '%p %y %m %n %s %l %T@\n' | LC_ALL=C sort | LC_ALL=C cat -v
python3 -c 'import os; print(os.getxattr("file", "user.tag"))'"#;

#[test]
fn the_root_is_one_filesystem_and_what_a_user_writes_in_etc_lasts() {
    let rig = Rig::start(&[]);
    let source = rig.create();
    source.sh(COMPARE_INODES);

    source.sh(
        "echo 192.0.2.1 added >>/etc/hosts; sed -i s/added/edited/ /etc/hosts; echo options ndots:3 >>/etc/resolv.conf",
    );
    let snapshot = source.snapshot();
    let cold = rig.api().create(json!({"from_snapshot": snapshot, "cold": true}));
    for sandbox in [rig.api().restore(&snapshot), source.fork(), cold] {
        assert_contains(&sandbox.sh("getent hosts edited"), "192.0.2.1");
        assert_contains(&sandbox.sh("getent hosts $HOSTNAME"), "127.0.1.1");
        assert!(!sandbox.sh("cat /etc/hosts").contains(&source.id));
        assert_contains(&sandbox.sh("cat /etc/resolv.conf"), "ndots:3");
    }
}

#[test]
fn a_new_volume_is_empty_and_a_user_can_write_in_it_or_own_it() {
    let rig = Rig::start(&[]);
    let api = rig.api();
    api.create_volume("open", 16);
    mayfly(&rig, &["volume", "create", "own", "--size", "16", "--uid", "1000"]);
    let sandbox = api.create(json!({"volumes": [{"name": "open"}, {"name": "own"}]}));
    assert_eq!(sandbox.sh("stat --format='%U:%G %a' /mnt/open /mnt/own"), "root:root 777\nuser:user 755");

    sandbox.sh("git init -q /tmp/a; git clone -q /tmp/a /mnt/open; git -C /mnt/open status");
    let as_user =
        "touch /mnt/open/mine && git init -q /tmp/b && git clone -q /tmp/b /mnt/own && git -C /mnt/own status";
    let result = sandbox.exec(json!({"cmd": as_user, "user": "user"}));
    assert_eq!(result["exit_code"], 0, "{result}");

    for (request, cause) in [
        (json!({"name": "a", "size_mb": 16, "gid": 1}), "`gid` needs `uid`"),
        (json!({"name": "a", "size_mb": 16, "uid": u32::MAX}), "`uid`"),
        (json!({"name": "a", "from_volume": "own", "uid": 1}), "a clone keeps"),
    ] {
        api.post("/v1/volumes", request).refused(400, "invalid_request", cause);
    }
}

#[test]
fn cp_keeps_what_cp_archive_keeps_and_a_terminal_is_as_sshs() {
    let rig = Rig::start(&[]);
    let sandbox = rig.create();
    let local = |script: &str| rig.sh(&format!("cd {:?}; {script}", rig.scratch)).trim_end().to_owned();
    let remote = |path: &str| format!("{}:{path}", sandbox.id);
    local(MAKE_TREE);
    let original = local(&format!("cd tree; {DESCRIBE_TREE}"));

    mayfly(&rig, &["cp", "--user", "user", "tree", &remote("/home/user")]);
    assert_eq!(sandbox.sh(&format!("cd /home/user/tree; {DESCRIBE_TREE}")), original);
    mayfly(&rig, &["cp", &remote("/home/user/tree"), "back"]);
    assert_eq!(local(&format!("cd back; {DESCRIBE_TREE}")), original);
    mayfly(&rig, &["cp", "tree/.", &remote("/tmp")]);
    assert_eq!(sandbox.sh("stat --format=%a /tmp"), "1777");

    // The user may write here only as a member of the group.
    sandbox.sh("install -d -g staff -m 775 /shared; usermod --append --groups staff user");
    mayfly(&rig, &["cp", "--user", "user", "tree/file", &remote("/shared")]);
    mayfly(&rig, &["cp", &remote("/shared/file"), "single"]);
    assert_eq!(local("stat --format='%a %.9Y' single"), "664 981173106.123456789");

    let typed = sandbox
        .exec(json!({"cmd": "read -r line; echo \"<$line>\"", "stdin": "aé\x7fb\n", "pty": {"rows": 9, "cols": 80}}));
    assert_contains(typed["stdout"].as_str().unwrap(), "<ab>");
    for (term, expected) in [("tmux-256color", "tmux-256color"), ("xterm-unheard-of", "xterm-256color")] {
        let mut command = rig.cli(&["exec", "--tty", &sandbox.id, "echo $TERM $COLORTERM; tput colors"]);
        let screen = mayfly_qemu_tests::succeeded(command.envs([("TERM", term), ("COLORTERM", "truecolor")]));
        assert_contains(&screen, &format!("{expected} truecolor\r\n256"));
    }
}
