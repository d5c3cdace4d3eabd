//! Searches for a secret wherever it must not be.

use mayfly_qemu_tests::{Rig, Sandbox};

/// Whether any file of the supervisor's, or its log, has the text, compressed or not.
pub fn is_on_disk(rig: &Rig, text: &str) -> bool {
    let all = format!("cd {:?}; find . -type f -size -64M -exec zstdcat -f {{}} +; tar -cSf - machines", rig.data);
    rig.log().contains(text)
        || rig.sh(&format!("({all}) | grep -acF -e '{text}' -e {} || [ $? = 1 ]", hex::encode(text))) != "0\n"
}

/// Asserts that the secret is not on the host's disk, in the log, or in anything that describes the sandbox.
#[track_caller]
pub fn assert_nowhere(rig: &Rig, sandbox: &Sandbox, secret: &str) {
    let files = rig.sh(&format!("grep -rlF --exclude-dir=store --exclude=disk {secret} {:?} || [ $? = 1 ]", rig.data));
    assert_eq!(files, "");
    let own = ["", "/receipt", "/resources", "/logs", "/processes"].map(|rest| sandbox.path(rest));
    for path in own.iter().map(String::as_str).chain([
        "/v1/sandboxes",
        "/v1/receipts",
        "/v1/events",
        "/v1/audit",
        "/v1/keys",
        "/metrics",
    ]) {
        assert!(!rig.api().get(path).text.contains(secret), "{path} shows it");
    }
    assert!(!rig.log().contains(secret));
}
