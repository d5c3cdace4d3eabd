//! A guest that runs out of memory, and programs that only seem to.

use mayfly_qemu_tests::{Rig, assert_contains};
use serde_json::json;

use crate::support::cli::{mayfly, outcome};
use crate::support::guests::HOG;

const NOTICE: &str = "out of memory: a process was killed. Give the sandbox a larger `memory_mb`";

#[test]
fn a_program_that_outgrows_the_memory_is_killed_and_everybody_is_told_why() {
    let rig = Rig::start(&[]);
    let sandbox = rig.create();
    sandbox.sh("head -c 20M /dev/zero > /big; sync");
    let bystander = sandbox.spawn(json!({"cmd": "read -r; exit 3", "open_stdin": true}));

    let killed = sandbox.exec(json!({"cmd": format!("exec {HOG}"), "timeout_seconds": 100}));
    assert_eq!(killed["exit_code"], 137, "{killed}");
    assert_eq!(killed["out_of_memory"], true);
    assert_contains(killed["stderr"].as_str().unwrap(), NOTICE);
    assert_contains(&sandbox.get("/logs").text, "Out of memory");

    // A shell outlives its child, and the notice comes when the child dies.
    let (code, stdout, stderr) = outcome(&mut rig.cli(&["exec", &sandbox.id, &format!("{HOG}; sleep 1; echo on >&2")]));
    assert_eq!(code, 0, "{stdout}{stderr}");
    assert_contains(&stderr, NOTICE);
    assert!(stderr.ends_with("on\n"), "{stderr}");

    sandbox.post(&format!("{bystander}/signal"), json!({"signal": "KILL"})).expect(204);
    let exit = sandbox.follow(&format!("{bystander}/output")).finish().1.1;
    assert_eq!(exit["out_of_memory"], false, "{exit}");
    assert_eq!(sandbox.sh("echo alive | tee /dev/console"), "alive");

    let receipt = sandbox.destroy();
    let figure = |name: &str| receipt["guest"][name].as_u64().unwrap();
    assert_eq!(figure("oom_kills"), 2, "{receipt}");
    assert!(figure("peak_memory_bytes") > 400 << 20, "{receipt}");
    assert!(figure("disk_used_bytes") > 20 << 20, "{receipt}");
    assert!((1..=receipt["usage"]["cpu_ms"].as_u64().unwrap() * 100).contains(&figure("cpu_ms")), "{receipt}");
    assert_contains(receipt["console_tail"].as_str().unwrap(), "alive");
    assert_contains(&mayfly(&rig, &["receipt", &sandbox.id]), "out of memory");
}

#[test]
fn a_program_may_reserve_far_more_than_there_is_and_stream_files_through_what_is_left() {
    let rig = Rig::start(&[]);
    let sandbox = rig.api().create(json!({"memory_mb": 128}));
    sandbox.sh("python -c '
import mmap, os
reserved = mmap.mmap(-1, 64 << 30, mmap.MAP_PRIVATE)
held = b\"x\" * (55 << 20)
assert os.system(\"head -c 150M /dev/zero >/big && cat /big /big >/dev/null\") == 0'");
    assert_eq!(sandbox.destroy()["guest"]["oom_kills"], 0);
}

#[test]
#[ignore = "it runs a build under emulation: run `./dev guest-tests`"]
fn a_build_that_outgrows_its_memory_names_the_setting() {
    let rig = Rig::start(&[]);
    let dockerfile = "FROM mayfly/base\nRUN [\"tail\", \"/dev/zero\"]";
    let request = json!({"name": "large", "dockerfile": dockerfile, "builder_memory_mb": 512});
    rig.api().fail_to_build(request, &[], "ran out of memory: raise `builder_memory_mb`");
}
