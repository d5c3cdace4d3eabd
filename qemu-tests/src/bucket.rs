//! An S3 bucket for a rig: SeaweedFS, on its loopback.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::appliance::Owned;
use crate::skip::skip;
use crate::{Api, Rig, eventually};

/// SeaweedFS's own view of the bucket, which the product has no part in.
const FILES: &str = "http://127.0.0.1:8888";

pub struct Bucket {
    directory: PathBuf,
    _server: Owned,
}

impl Bucket {
    pub const SECRET: &str = "the-buckets-secret";

    /// Adds the flags for it to the rig's. Gives `None` after saying that the test is skipped.
    pub fn attach(rig: &mut Rig) -> Option<Self> {
        let Some(weed) = std::env::var_os("MAYFLY_TEST_WEED").filter(|path| !path.is_empty()) else {
            return skip("it needs SeaweedFS, which ./dev installs if there is micromamba");
        };
        let directory = rig.scratch.join("bucket");
        std::fs::create_dir(&directory).unwrap();
        let credentials = json!([{"accessKey": "mayfly", "secretKey": Self::SECRET}]);
        let identity =
            json!({"name": "mayfly", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]});
        std::fs::write(directory.join("s3.json"), json!({"identities": [identity]}).to_string()).unwrap();

        // It keeps sockets with fixed names in /tmp. Its program may be there too, so that is opened first.
        let mut server = Command::new("unshare");
        let private = r#"exec 9<"$0" && mount -t tmpfs tmp /tmp && exec /proc/self/fd/9 "$@""#;
        server.args(["--mount", "sh", "-c", private]).arg(weed);
        server.args(["server", "-dir=.", "-ip=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=256"]);
        server.args(["-volume.max=64", "-volume.minFreeSpace=0", "-s3", "-s3.config=s3.json"]);
        let log = std::fs::File::create(directory.join("log")).unwrap();
        let server = Owned::start(
            server.env_clear().env("PATH", "/usr/bin:/bin").current_dir(&directory).stdout(Stdio::null()).stderr(log),
        );
        let files = Api::at(FILES, "", None);
        eventually("SeaweedFS takes a file", || {
            let stored = files.request("PUT", "/buckets/cold/unrelated").body(vec![7; 100_000]).send();
            stored.and_then(reqwest::blocking::Response::error_for_status)
        });
        eventually("SeaweedFS serves S3", || std::net::TcpStream::connect("127.0.0.1:8333"));

        let flags = ["--s3-url", "http://127.0.0.1:8333/cold/tier", "--s3-access-key-id", "mayfly"];
        rig.flags.extend(flags.into_iter().chain(["--s3-secret-access-key", Self::SECRET]).map(str::to_owned));
        Some(Self { directory, _server: server })
    }

    fn walk(files: &Api, path: &str) -> Vec<String> {
        let listing = files.request("GET", &format!("{path}/?limit=10000")).header("Accept", "application/json");
        let listing: Value = listing.send().unwrap().json().unwrap_or_default();
        let entries = listing["Entries"].as_array().cloned().unwrap_or_default();
        let inside = |entry: Value| match (entry["FullPath"].as_str().unwrap(), entry["Mode"].as_u64().unwrap() >> 31) {
            (path, 0) => vec![path.to_owned()],
            (path, _) => Self::walk(files, path),
        };
        entries.into_iter().flat_map(inside).collect()
    }

    /// The path of each object under the supervisors' prefix.
    pub fn objects(&self) -> Vec<String> {
        Self::walk(&Api::at(FILES, "", None), "/buckets/cold/tier")
    }

    pub fn read(&self, object: &str) -> Vec<u8> {
        Api::at(FILES, "", None)
            .request("GET", object)
            .send()
            .unwrap()
            .error_for_status()
            .unwrap()
            .bytes()
            .unwrap()
            .into()
    }

    pub fn write(&self, object: &str, bytes: Vec<u8>) {
        Api::at(FILES, "", None).request("PUT", object).body(bytes).send().unwrap().error_for_status().unwrap();
    }

    /// Makes the rig's host refuse, or let through again, all that goes to the bucket.
    pub fn set_reachable(&self, rig: &Rig, is_reachable: bool) {
        let refuse = "add table inet outage; add chain inet outage out { type filter hook output priority 0; }; \
                      add rule inet outage out tcp dport 8333 reject with tcp reset";
        rig.sh(&format!("nft '{}'", if is_reachable { "delete table inet outage" } else { refuse }));
    }
}

impl Drop for Bucket {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = std::fs::read_to_string(self.directory.join("log")).unwrap_or_default();
            eprintln!("--- SeaweedFS's log ends:\n{}", log.lines().rev().take(5).collect::<Vec<_>>().join("\n"));
        }
    }
}
