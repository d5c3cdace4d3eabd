//! An S3 bucket for a rig: SeaweedFS, on its loopback.

use std::fs::{self, File};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use reqwest::blocking::Response;
use serde_json::{Value, json};

use crate::client::api::Api;
use crate::host::rig::Rig;
use crate::skip::skip;
use crate::support::process::Owned;
use crate::support::text::last_lines;
use crate::support::wait::eventually;

/// The bit of an entry's mode by which SeaweedFS marks a directory.
const DIRECTORY_BIT: u64 = 1 << 31;

/// A bucket whose server runs until this is dropped.
pub struct Bucket {
    directory: PathBuf,
    _server: Owned,
}

/// A client of SeaweedFS's own view of the bucket, in which the product has no part.
fn filer() -> Api {
    Api::at("http://127.0.0.1:8888", "", None)
}

fn start_server(weed: &Path, directory: &Path) -> Owned {
    let credentials = json!([{"accessKey": "mayfly", "secretKey": Bucket::SECRET}]);
    let identity = json!({"name": "mayfly", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]});
    fs::write(directory.join("s3.json"), json!({"identities": [identity]}).to_string()).unwrap();

    // SeaweedFS keeps sockets with fixed names in /tmp. Its program may be there too, so that is opened first.
    let with_private_tmp = r#"exec 9<"$0" && mount -t tmpfs tmp /tmp && exec /proc/self/fd/9 "$@""#;
    let mut server = Command::new("unshare");
    server.args(["--mount", "sh", "-c", with_private_tmp]).arg(weed);
    server.args([
        "server",
        "-dir=.",
        "-ip=127.0.0.1",
        "-ip.bind=0.0.0.0",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=256",
    ]);
    server.args(["-volume.max=64", "-volume.minFreeSpace=0", "-s3", "-s3.config=s3.json"]);
    server.env_clear().env("PATH", "/usr/bin:/bin").current_dir(directory);
    server.stdout(Stdio::null()).stderr(File::create(directory.join("log")).unwrap());
    Owned::start(&mut server)
}

/// The path of each file below a directory of the filer.
fn files_below(filer: &Api, directory: &str) -> Vec<String> {
    let request = filer.request("GET", &format!("{directory}/?limit=10000")).header("Accept", "application/json");
    let listing: Value = request.send().unwrap().json().unwrap_or_default();

    let mut files = Vec::new();
    for entry in listing["Entries"].as_array().into_iter().flatten() {
        let path = entry["FullPath"].as_str().unwrap();
        if entry["Mode"].as_u64().unwrap() & DIRECTORY_BIT == 0 {
            files.push(path.to_owned());
        } else {
            files.extend(files_below(filer, path));
        }
    }
    files
}

impl Bucket {
    pub const SECRET: &str = "the-buckets-secret";
    /// Where SeaweedFS serves S3.
    pub(super) const ADDRESS: &str = "127.0.0.1:8333";

    /// Starts a bucket, and adds its flags to the rig's. Gives `None` after saying that the test is skipped.
    pub fn attach(rig: &mut Rig) -> Option<Self> {
        let bucket = Self::start(&rig.scratch)?;
        rig.flags.extend(Self::flags("127.0.0.1"));
        Some(bucket)
    }

    /// The flags that name the bucket, for a program that reaches this namespace at `address`.
    pub fn flags(address: &str) -> [String; 6] {
        let url = format!("http://{address}:8333/cold/tier");
        ["--s3-url", &url, "--s3-access-key-id", "mayfly", "--s3-secret-access-key", Self::SECRET].map(str::to_owned)
    }

    /// Starts a bucket that has its files below `scratch`. Gives `None` after saying that the test is skipped.
    pub fn start(scratch: &Path) -> Option<Self> {
        let Some(weed) = std::env::var_os("MAYFLY_TEST_WEED").filter(|path| !path.is_empty()) else {
            return skip("it needs SeaweedFS, which ./dev installs if there is micromamba");
        };
        let directory = scratch.join("bucket");
        fs::create_dir(&directory).unwrap();
        let server = start_server(weed.as_ref(), &directory);

        let filer = filer();
        eventually("SeaweedFS takes a file", || {
            let stored = filer.request("PUT", "/buckets/cold/unrelated").body(vec![7; 100_000]).send();
            stored.and_then(Response::error_for_status)
        });
        eventually("SeaweedFS serves S3", || TcpStream::connect(Self::ADDRESS));

        Some(Self { directory, _server: server })
    }

    /// The path of each object under the supervisors' prefix.
    pub fn objects(&self) -> Vec<String> {
        files_below(&filer(), "/buckets/cold/tier")
    }

    /// Tells whether the rig's bucket has an object at this path.
    pub(super) fn has(object: &str) -> bool {
        let (directory, _) = object.rsplit_once('/').unwrap();
        files_below(&filer(), directory).iter().any(|path| path == object)
    }

    pub fn remove(&self, object: &str) {
        filer().request("DELETE", object).send().unwrap().error_for_status().unwrap();
    }

    pub fn read(&self, object: &str) -> Vec<u8> {
        let response = filer().request("GET", object).send().unwrap();
        response.error_for_status().unwrap().bytes().unwrap().into()
    }

    pub fn write(&self, object: &str, bytes: Vec<u8>) {
        filer().request("PUT", object).body(bytes).send().unwrap().error_for_status().unwrap();
    }

    /// Gives how many bytes the bucket sends to the rig's host during some work, counted by the kernel.
    pub fn bytes_sent_during(&self, rig: &Rig, work: impl FnOnce()) -> u64 {
        let count = "add table inet sent; add chain inet sent out { type filter hook output priority 0; }; \
                     add rule inet sent out tcp sport 8333 counter";
        rig.sh(&format!("nft '{count}'"));
        work();
        let listed = rig.sh("nft list table inet sent; nft delete table inet sent");
        listed.split_whitespace().skip_while(|word| *word != "bytes").nth(1).unwrap().parse().unwrap()
    }

    /// Makes the rig's host refuse, or let through again, all that goes to the bucket.
    pub fn set_reachable(&self, rig: &Rig, is_reachable: bool) {
        let refuse = "add table inet outage; add chain inet outage out { type filter hook output priority 0; }; \
                      add rule inet outage out tcp dport 8333 reject with tcp reset";
        let commands = if is_reachable { "delete table inet outage" } else { refuse };
        rig.sh(&format!("nft '{commands}'"));
    }
}

impl Drop for Bucket {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read_to_string(self.directory.join("log")).unwrap_or_default();
            eprintln!("--- SeaweedFS's log ends:\n{}", last_lines(log.lines(), 5));
        }
    }
}
