//! A job in one command.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use mayfly_qemu_tests::{Image, Layer, Rig, assert_contains, succeeded, until, write_files};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use crate::support::cli::{mayfly, outcome};
use crate::support::cutter::{Cut, Cutter};
use crate::support::hosts::rig_with_registry;
use crate::support::json::column;

fn run(rig: &Rig, flags: &str, script: &str) -> Command {
    let mut command = rig.cli(&["run"]);
    command.args(flags.split_whitespace()).args(["--", "sh", "-c", script]);
    command
}

#[track_caller]
fn output_of(rig: &Rig, flags: &str, script: &str) -> String {
    let (code, stdout, stderr) = outcome(&mut run(rig, flags, script));
    assert_eq!(code, 0, "{stderr}");
    stdout
}

/// Starts a job, and returns once its command has printed a line. The job's input stays open.
fn begin(rig: &Rig, flags: &str, script: &str) -> Child {
    let mut job = run(rig, flags, script).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut byte = [0];
    while byte != *b"\n" {
        job.stdout.as_mut().unwrap().read_exact(&mut byte).unwrap();
    }
    job
}

fn send(job: &Child, signal: Signal) {
    kill(Pid::from_raw(job.id() as i32), signal).unwrap();
}

fn read(rig: &Rig, path: &str) -> String {
    fs::read_to_string(rig.scratch.join(path)).unwrap()
}

fn a_failure_leaves_its_artifacts_and_a_snapshot(rig: &Rig) {
    write_files(&rig.scratch, &[("project/input", "given\n"), ("out/earlier", "")]);
    let flags = "--copy project -u user --artifact out --artifact deep/log --artifact absent --artifact link/x \
                 --snapshot-on-failure --outputs outputs";
    std::os::unix::fs::symlink("project", rig.scratch.join("link")).unwrap();
    let script = "mkdir out deep link; cp input out/copy; pwd | tee deep/log link/x; exit 3";
    let (code, stdout, stderr) = outcome(&mut run(rig, flags, script));

    assert_eq!((code, &*stdout), (3, "/work\n"), "{stderr}");
    assert_eq!([read(rig, "out/copy"), read(rig, "out/earlier"), read(rig, "deep/log")], ["given\n", "", "/work\n"]);
    assert_contains(&stderr, "there is no artifact absent");
    assert_contains(&stderr, "link is a symbolic link here");
    assert!(!rig.scratch.join("project/x").exists());

    let [snapshot] = &rig.api().list("/v1/snapshots")[..] else { panic!("there is not one snapshot: {stderr}") };
    let id = snapshot["id"].as_str().unwrap();
    assert_contains(&stderr, &format!("mayfly shell --from-snapshot {id} --cwd /work"));
    let sandbox = snapshot["sandbox_id"].as_str().unwrap();
    assert_eq!(read(rig, "outputs"), format!("MAYFLY_SANDBOX={sandbox}\nMAYFLY_EXIT_CODE=3\nMAYFLY_SNAPSHOT={id}\n"));
    mayfly(rig, &["snapshot", "rm", id]);
}

fn parallel_jobs_each_get_a_copy_of_the_cache(rig: &Rig) {
    let cache = "--cache deps:/deps --cache-size 32M --snapshot-on-failure";
    output_of(rig, &format!("{cache} -w /tmp --artifact made"), "echo first | tee /deps/file >made");
    assert_eq!(read(rig, "made"), "first\n");

    let mut slow = begin(rig, "--cache deps:/deps", "echo slow >>/deps/file; echo; cat; cat /deps/file; exit 1");
    mayfly(rig, &["volume", "set", "deps", "--size", "64M"]);
    assert_eq!(
        output_of(rig, cache, "cat /deps/file; echo second >/deps/file; head -c 40M /dev/zero >/deps/large"),
        "first\n"
    );
    drop(slow.stdin.take());
    assert_eq!(slow.wait_with_output().unwrap().stdout, b"first\nslow\n");

    let saves = || column(&rig.api().get("/v1/events?subject=deps").expect(200), "action");
    assert_eq!(
        output_of(rig, "--copy project --cache deps:modules:ro", "cat modules/file; rm modules/file"),
        "second\n"
    );
    write_files(&rig.scratch, &[("project/web/source", "given\n")]);
    let nested = "--copy project -u user --cache deps:web/modules:ro";
    assert_eq!(output_of(rig, nested, "cat web/source web/modules/file"), "given\nsecond\n");
    assert_eq!(saves().iter().filter(|action| *action == "volume.replaced").count(), 2);
    assert_eq!(column(&rig.api().get("/v1/volumes").expect(200), "name"), ["deps"]);
    assert!(rig.api().list("/v1/snapshots").is_empty());
}

fn a_job_waits_for_room(rig: &Rig) {
    mayfly(rig, &["org", "quota", "default", "--sandboxes", "1", "--memory-mb", "1G"]);
    let blocker = rig.create();
    for (flags, cause) in [("", "quota of `sandboxes`"), ("--wait 1s", "no room within 1s")] {
        let (code, _, stderr) = outcome(&mut run(rig, flags, "true"));
        assert_eq!(code, 125);
        assert_contains(&stderr, cause);
    }

    let waiting = || {
        let mut job = run(rig, "--wait 1h", "echo ran").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        assert_contains(
            &BufReader::new(job.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap(),
            "waiting up to 1h",
        );
        job
    };
    let mut cancelled = waiting();
    send(&cancelled, Signal::SIGTERM);
    assert_eq!(cancelled.wait().unwrap().code(), Some(143));
    let admitted = waiting();
    blocker.destroy();
    assert_eq!(admitted.wait_with_output().unwrap().stdout, b"ran\n");

    let (code, _, stderr) = outcome(&mut run(rig, "--wait 1h --memory 2G", "true"));
    assert_eq!(code, 125);
    assert_contains(&stderr, "alone needs 2048");
}

#[test]
fn a_job_has_its_files_a_snapshot_of_its_failure_a_cache_and_its_turn() {
    let rig = Rig::start(&[]);
    a_failure_leaves_its_artifacts_and_a_snapshot(&rig);
    parallel_jobs_each_get_a_copy_of_the_cache(&rig);
    a_job_waits_for_room(&rig);
    rig.assert_no_machines();
    rig.assert_clean();
}

/// Runs a job that copies its input to its output, through `cutter`, and checks every byte. `meanwhile` is called after
/// each of the first two MiB.
fn assert_echo_survives(rig: &mut Rig, cutter: &Cutter, flags: &str, mut meanwhile: impl FnMut(&mut Rig, usize)) {
    let input: Vec<u8> = (0..1_200_000u32).flat_map(u32::to_le_bytes).collect();
    fs::write(rig.scratch.join("input"), &input).unwrap();
    let mut job = run(rig, flags, "echo once >>/runs; cat; cat /runs >&2; exit 7");
    job.env("MAYFLY_URL", &cutter.url).stdin(fs::File::open(rig.scratch.join("input")).unwrap());
    let mut job = job.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();

    let mut output = Vec::new();
    for turn in 0..2 {
        job.stdout.as_mut().unwrap().take(1 << 20).read_to_end(&mut output).unwrap();
        meanwhile(rig, turn);
    }
    let rest = job.wait_with_output().unwrap();
    output.extend(rest.stdout);
    let stderr = String::from_utf8(rest.stderr).unwrap();
    assert_eq!(rest.status.code(), Some(7), "{stderr}");
    assert!(output == input, "{} bytes of {} came back: {stderr}", output.len(), input.len());
    assert_eq!(stderr.matches("once").count(), 1, "{stderr}");
    cutter.assert_all_happened();
    assert!(rig.api().list("/v1/sandboxes").is_empty());
}

fn a_cancelled_job_leaves_nothing(rig: &Rig) {
    let flags = "--snapshot-on-failure --artifact left";
    let mut killed = begin(rig, "--heartbeat 4s -m job=killed", "echo; sleep 3000");
    let mut stubborn = begin(rig, flags, "trap '' TERM; touch left; echo; sleep 3000");
    send(&stubborn, Signal::SIGTERM);
    let mut polite = begin(rig, flags, "trap 'exit 0' INT; touch left; echo; sleep 3000 & wait");
    send(&polite, Signal::SIGINT);
    assert_eq!(polite.wait().unwrap().code(), Some(130));
    assert_eq!(stubborn.wait().unwrap().code(), Some(143));

    // By now only its heartbeats have kept it.
    let [alive] = &rig.api().list("/v1/sandboxes")[..] else { panic!("there is not one sandbox") };
    assert_eq!(alive["metadata"]["job"], "killed");
    killed.kill().unwrap();
    killed.wait().unwrap();
    assert_eq!(rig.api().sandbox(alive.clone()).await_receipt()["reason"], "max_lifetime");
    assert!(rig.api().list("/v1/snapshots").is_empty());
    assert!(!rig.scratch.join("left").exists());
}

#[test]
fn a_job_lives_through_restarts_and_cut_connections_and_a_cancelled_one_leaves_nothing() {
    let mut rig = Rig::start(&[]);
    let cuts = [
        Cut::Reply("boot_mode"),
        Cut::Reply("output_bytes"),
        Cut::Upload(300_000),
        Cut::Download(300_000),
        Cut::Reply("confirmed_at"),
    ];
    assert_echo_survives(&mut rig, &Cutter::start(&cuts), "", |rig, turn| {
        if turn == 0 {
            rig.kill()
        } else {
            rig.stop()
        }
        rig.serve();
    });
    assert_eq!(rig.api().list("/v1/receipts").len(), 1);

    a_cancelled_job_leaves_nothing(&rig);
    rig.assert_no_machines();
}

#[test]
#[ignore = "it waits out long outages: run `./dev job-tests`"]
fn a_job_lives_through_a_silent_cut_and_a_restart_that_is_longer_than_its_heartbeat() {
    let mut rig = Rig::start(&[]);
    assert_echo_survives(&mut rig, &Cutter::start(&[Cut::Silently(300_000)]), "--heartbeat 10s", |rig, turn| {
        if turn == 0 {
            rig.stop();
            std::thread::sleep(Duration::from_secs(15));
            rig.serve();
        }
    });

    let mut abandoned = begin(&rig, "--reconnect 2s --heartbeat 10s", "echo; sleep 3000");
    rig.kill();
    assert_eq!(abandoned.wait().unwrap().code(), Some(125));
    rig.serve();
    until("its sandbox is gone", || rig.api().list("/v1/sandboxes").is_empty());

    rig.arm("make.disk", "stall");
    let mut early = run(&rig, "", "sleep 3000").spawn().unwrap();
    until("its sandbox is being made", || !rig.api().list("/v1/sandboxes?status=creating").is_empty());
    send(&early, Signal::SIGTERM);
    rig.disarm("make.disk");
    assert_eq!(early.wait().unwrap().code(), Some(143));

    rig.arm("make.disk", "stall");
    let mut cut_off = run(&rig, "--heartbeat 10s", "sleep 3000").spawn().unwrap();
    until("its sandbox is being made", || !rig.api().list("/v1/sandboxes?status=creating").is_empty());
    rig.kill();
    let cancelled_at = Instant::now();
    send(&cut_off, Signal::SIGTERM);
    assert_eq!(cut_off.wait().unwrap().code(), Some(125));
    assert!(cancelled_at.elapsed() < Duration::from_secs(60));
    rig.disarm("make.disk");
    rig.serve();
    until("its sandbox is gone", || rig.api().list("/v1/sandboxes").is_empty());
    rig.assert_no_machines();
}

#[test]
#[ignore = "it restarts the supervisor often: run `./dev job-tests`"]
fn a_cache_is_saved_whole_and_once_wherever_the_supervisor_dies() {
    let mut rig = Rig::start(&[]);
    let flags = "--cache deps:/deps --cache-size 32M";
    let steps =
        ["commit.volume_plan", "make.volume", "commit.volume_ready", "committed.volume_ready", "release.volume"];
    for step in steps {
        let mut job = begin(&rig, flags, &format!("echo {step} >>/deps/jobs; echo; cat"));
        rig.arm(step, "crash");
        drop(job.stdin.take());
        rig.revive();
        assert_eq!(job.wait().unwrap().code(), Some(0), "{step}");
    }
    assert_eq!(output_of(&rig, flags, "cat /deps/jobs").lines().collect::<Vec<_>>(), steps);

    // Another developer can neither copy nor replace it until it is shared, and a save leaves it shared.
    rig.api().post("/v1/people", json!({"name": "bob", "role": "developer"})).expect(201);
    let bob = rig.api().post("/v1/keys", json!({"person": "bob"})).expect(201)["key"].as_str().unwrap().to_owned();
    let with_copy = json!({"volumes": [{"name": "deps", "copy": true}]});
    rig.api_with(&bob).post("/v1/sandboxes", with_copy).refused(404, "not_found", "deps");
    rig.api().send("PUT", "/v1/shares/deps?kind=volume", json!({"people": ["bob"]})).expect(200);
    let as_bob = |script| succeeded(run(&rig, flags, script).env("MAYFLY_API_KEY", &bob));
    as_bob("echo bob >/deps/jobs");
    assert_eq!(as_bob("cat /deps/jobs"), "bob\n");
    until("one volume is left", || fs::read_dir(rig.data.join("volumes")).unwrap().count() == 1);
    rig.assert_clean();
}

#[test]
#[ignore = "it builds a template: run `./dev job-tests`"]
fn jobs_in_an_image_share_one_build_which_outlives_a_restart() {
    let Some((mut rig, _internet, registry)) = rig_with_registry(&[]) else { return };
    let settings = json!({"Env": ["PATH=/bin", "ORIGIN=image"], "User": "app"});
    registry.push("team/tool", "1", &Image::new(settings, vec![Layer::busybox().unwrap().bytes()]));
    write_files(&rig.scratch, &[("project/deep/input", "given\n")]);

    let jobs = ["one", "two"].map(|name| {
        let flags = format!("--image team/tool:1 --copy project --artifact {name}");
        let script = format!("mkdir {name}; echo $(id -un) $ORIGIN >>deep/input; cp deep/input {name}");
        run(&rig, &flags, &script).spawn().unwrap()
    });
    until("a build runs", || rig.api().list("/v1/templates/builds").iter().any(|build| build["status"] == "running"));
    rig.kill();
    rig.serve();
    for mut job in jobs {
        assert!(job.wait().unwrap().success());
    }
    assert_eq!([read(&rig, "one/input"), read(&rig, "two/input")], ["given\napp image\n"; 2]);

    assert_eq!(output_of(&rig, "--image team/tool:1", "echo $ORIGIN"), "image\n");
    let as_root = "--image team/tool:1 -u 0 --copy project --artifact private";
    output_of(&rig, as_root, "umask 077; mkdir private; echo kept >private/file");
    assert_eq!(read(&rig, "private/file"), "kept\n");
    let builds = rig.api().list("/v1/templates/builds");
    assert_eq!(builds.iter().filter(|build| build["status"] == "done" && build["reused"] == false).count(), 1);
    let template = rig.api().get(&format!("/v1/templates/{}", builds[0]["name"].as_str().unwrap())).expect(200);
    assert!(template["expires_at"].is_string(), "{template}");

    let (code, _, stderr) = outcome(&mut run(&rig, "--image team/absent --wait 1h", "true"));
    assert_eq!(code, 125);
    assert_contains(&stderr, "cannot use the image team/absent");
}
