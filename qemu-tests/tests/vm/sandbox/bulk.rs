//! Gigabytes through a supervisor that stays small.

use std::io::{self, Read};

use mayfly_qemu_tests::Rig;
use serde_json::json;
use sha2::{Digest, Sha256};

const GIB: u64 = 1 << 30;
const MAX_SUPERVISOR_MIB: f64 = 100.0;
/// An exec keeps up to 16 MiB of output. The rest is for buffers, and for code that runs for the first time.
const MAX_GROWTH_MIB: f64 = 40.0;

/// A block of noise over and over. Its length is prime, so a piece that is lost or repeated changes the hash.
struct Noise(io::Cursor<Vec<u8>>);

impl Read for Noise {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.set_position(self.0.position() % self.0.get_ref().len() as u64);
        self.0.read(buffer)
    }
}

fn noise() -> impl Read {
    let block = (0u32..).flat_map(|number| Sha256::digest(number.to_le_bytes())).take(1_000_003);
    Noise(io::Cursor::new(block.collect())).take(GIB)
}

fn hash(mut reader: impl Read) -> String {
    let mut hasher = Sha256::new();
    let mut buffer = vec![0; 1 << 18];
    while let length @ 1.. = reader.read(&mut buffer).unwrap() {
        hasher.update(&buffer[..length]);
    }
    hex::encode(hasher.finalize())
}

#[test]
#[ignore = "it takes a minute or more: run `./dev slow-tests`"]
fn a_gib_file_goes_in_and_out_with_the_same_hash() {
    let rig = Rig::start(&[]);
    let sandbox = rig.create();
    assert_eq!(sandbox.put_file("path=/big", reqwest::blocking::Body::sized(noise(), GIB)).expect(200)["size"], GIB);
    let download = sandbox.api.request("GET", &sandbox.path("/fs?path=/big")).send().unwrap();
    assert_eq!(hash(download), hash(noise()));
    assert!(rig.memory_mib("VmHWM") < MAX_SUPERVISOR_MIB, "{}", rig.memory_mib("VmHWM"));
}

#[test]
#[ignore = "it takes a minute or more: run `./dev slow-tests`"]
fn a_command_prints_a_gib() {
    let rig = Rig::start(&[]);
    let sandbox = rig.create();
    let peak_before = rig.memory_mib("VmHWM");
    let script = "python -c 'import os\nblock = b\"x\" * 2**20\nfor _ in range(1024): os.write(1, block)'";
    let mut printed = 0;
    let mut last = None;
    for (name, data) in sandbox.stream(json!({"cmd": script})) {
        printed += data["chunk"].as_str().map_or(0, str::len) as u64;
        last = Some((name, data["exit_code"].clone()));
    }
    assert_eq!(printed, GIB);
    assert_eq!(last, Some(("exit".into(), json!(0))));

    // Unstreamed, it keeps the start and says so. NULs are the worst case: each takes six bytes of JSON.
    let result = sandbox.exec(json!({"cmd": "head -c 20M /dev/zero; head -c 9M /dev/zero >&2"}));
    assert_eq!(result["truncated"], true);
    assert_eq!(result["stdout_bytes"], json!(20 << 20));
    assert_eq!(result["stdout"].as_str().unwrap().len(), 8 << 20);

    // A debug build maps about 75 MiB of its own code, so with the kept output it passes the limit of the whole.
    let growth = rig.memory_mib("VmHWM") - peak_before;
    assert!(growth < MAX_GROWTH_MIB, "the supervisor's peak grew by {growth:.0} MiB");
}
