//! What a VMM could do if its guest took it over.

use std::fs;
use std::path::Path;

use mayfly_qemu_tests::{Rig, assert_contains};

fn status(process: &Path, field: &str) -> String {
    let status = fs::read_to_string(process.join("status")).unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix(&format!("{field}:")))
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap_or("")
        .into()
}

#[test]
fn a_vmm_has_its_own_uid_and_can_touch_nothing_shared() {
    let rig = Rig::start(&[]);
    let _sandboxes = [rig.create(), rig.create()];
    let [first, second] = &rig.vmms()[..] else { panic!("there should be two VMMs") };
    let uid = status(first, "Uid");
    let data = rig.data.display();
    assert_ne!(uid, "0");
    assert_ne!(uid, status(second, "Uid"));
    for (field, expected) in [("Gid", &*uid), ("Groups", ""), ("NoNewPrivs", "1"), ("Seccomp", "2")] {
        assert_eq!(status(first, field), expected, "{field}");
    }
    assert!(["CapEff", "CapPrm", "CapBnd"].iter().all(|set| status(first, set) == "0000000000000000"));
    let network = |process: &Path| fs::read_link(process.join("ns/net")).unwrap();
    assert_ne!(network(first), network(second));
    assert_ne!(network(first), network(&rig.proc()));
    assert_contains(&fs::read_to_string(first.join("cgroup")).unwrap(), &format!("mayfly-{}-m", rig.instance()));

    // Root lists every file; the VMM's uid, on the host and with no jail, tries each.
    let as_vmm = format!("setpriv --reuid {uid} --regid {uid} --clear-groups");
    let attempt = r#"for file; do if [ -r "$file" ] || [ -w "$file" ]; then echo "$file"; fi; done"#;
    let reachable = rig.sh(&format!("find {data} -mindepth 1 -print0 | xargs -0 {as_vmm} sh -c '{attempt}' sh"));
    assert_eq!(reachable, "");

    // In its jail, where it has the shared files open, it can write only its own disk and cannot see its neighbour.
    let [pid, neighbour] = [first, second].map(|process| process.file_name().unwrap().display());
    let jailed = |script: &str| rig.sh(&format!("nsenter --target {pid} --mount {as_vmm} sh -c '{script}'"));
    let shared = jailed(&format!("for fd in /proc/{pid}/fd/*; do readlink $fd; done | grep -c /store/"));
    assert!(shared.trim().parse::<u32>().unwrap() >= 4, "{shared}");
    let writable = jailed(&format!(
        "for fd in /proc/{pid}/fd/*; do if [ -f $fd -a -w $fd ]; then readlink $fd; fi; done | sort -u"
    ));
    assert!(writable.lines().all(|file| file.ends_with("/disk")), "{writable}");
    assert_eq!(writable.lines().count(), 1, "{writable}");
    assert_eq!(
        jailed(&format!("for path in {data} /tmp /proc/{neighbour}; do [ ! -e $path ] || echo $path; done")),
        ""
    );
    assert_eq!(jailed("for path in / /usr /dev /etc; do [ ! -w $path ] || echo $path; done"), "");
    for entry in fs::read_dir(first.join("fd")).unwrap().map(Result::unwrap) {
        if fs::read_link(entry.path()).is_ok_and(|file| file.to_string_lossy().contains("/store/")) {
            let info = fs::read_to_string(first.join("fdinfo").join(entry.file_name())).unwrap();
            let flags = info.lines().find_map(|line| line.strip_prefix("flags:")).unwrap();
            assert!(flags.ends_with('0'), "a shared file is open for writing: {info}");
        }
    }
}
