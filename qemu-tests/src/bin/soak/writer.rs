//! A sandbox that is sent files for its root disk and its volume. Each write that was answered must read back whole.

use mayfly_qemu_tests::{Api, Sandbox};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::client::{create, destroy, send_until_answered, until_answered};

const FILES_PER_DRIVE: usize = 2;
const FILE_BYTES: usize = 512 << 10;

/// What a writer did.
pub struct Written {
    pub sandbox: String,
    /// How many answered writes were read back from their drives.
    pub checked: usize,
}

/// Gives content that differs for each file, and from block to block.
fn content(number: usize, path: &str) -> Vec<u8> {
    let block = |index| Sha256::digest(format!("{number} {path} {index}")).repeat(128);
    (0..FILE_BYTES / 4096).flat_map(block).collect()
}

/// Sends files into a directory, and gives a line for `sha256sum --check` for each that was answered.
fn send_files(sandbox: &Sandbox, number: usize, directory: &str) -> Vec<String> {
    let mut answered = Vec::new();
    for index in 0..FILES_PER_DRIVE {
        let path = format!("{directory}/file{index}");
        let bytes = content(number, &path);
        let target = sandbox.path(&format!("/fs?path={path}"));
        let reply = until_answered(|| sandbox.api.request("PUT", &target).body(bytes.clone()));
        match reply.status {
            200 => answered.push(format!("{}  {path}\n", hex::encode(Sha256::digest(bytes)))),
            // Its VMM has been killed.
            404 | 410 => {}
            _ => panic!("lifecycle {number}: {reply:?}"),
        }
    }
    answered
}

/// Checks files as their drive has them, and tells whether it could. It cannot if the sandbox's VMM has been killed.
fn check(sandbox: &Sandbox, number: usize, sums: &[String]) -> bool {
    if sums.is_empty() {
        return true;
    }
    let script = r#"sync; for f in $FILES; do dd if=$f iflag=nocache count=0 status=none; done; printf %s "$SUMS" | sha256sum --check"#;
    let files: Vec<_> = sums.iter().filter_map(|line| line.split_whitespace().nth(1)).collect();
    let request = json!({"cmd": script, "env": {"SUMS": sums.concat(), "FILES": files.join(" ")}});
    let reply = until_answered(|| sandbox.api.request("POST", &sandbox.path("/exec")).json(&request));
    if [404, 410].contains(&reply.status) {
        return false;
    }
    assert_eq!(reply.expect(200)["exit_code"], 0, "lifecycle {number} lost a write: {reply:?}");
    true
}

pub fn run(api: &Api, number: usize) -> Written {
    let name = format!("data{number}");
    send_until_answered(api, "POST", "/v1/volumes", &name, &json!({"name": name, "size_mb": 32})).expect(201);
    let request = json!({"volumes": [{"name": name, "path": "/data"}]});
    let writer = create(api, "the writer starts", &number.to_string(), &request);

    let on_volume = send_files(&writer, number, "/data");
    let on_root = send_files(&writer, number, "/root");
    let mut checked = on_volume.len();
    if check(&writer, number, &on_root) {
        checked += on_root.len();
    }
    destroy(&writer);

    // The volume must have its files whatever became of its writer.
    for attempt in 0.. {
        let reader = create(api, "the reader starts", &format!("{number} reader {attempt}"), &request);
        let is_checked = check(&reader, number, &on_volume);
        destroy(&reader);
        if is_checked {
            break;
        }
    }
    let deleted = send_until_answered(api, "DELETE", &format!("/v1/volumes/{name}"), "", &Value::Null);
    assert!([204, 404].contains(&deleted.status), "lifecycle {number}: {deleted:?}");
    Written { sandbox: writer.id, checked }
}
