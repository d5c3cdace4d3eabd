//! The files in examples/, run as their READMEs say.

use std::fs;

use std::process::Command;

use mayfly_qemu_tests::{
    Api, Postgres, Provider, Rig, Server, Turn, URL, assert_contains, given, program, succeeded, until, write_files,
};
use serde_json::json;

use crate::support::cli::{mayfly, outcome};
use crate::support::json::column;

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples");

/// A command on the rig's host, which therefore ends with the rig. It starts in the scratch directory, whose `bin` is on
/// its path.
fn as_a_user(rig: &Rig, command: impl AsRef<std::ffi::OsStr>) -> Command {
    let cli = program("mayfly");
    let scratch = rig.scratch.display();
    let mut user = rig.command("env");
    user.arg(format!("--chdir={scratch}")).arg(command).env_clear().env("HOME", &rig.scratch);
    user.env("PATH", format!("{scratch}/bin:{}:/usr/bin:/usr/sbin", cli.parent().unwrap().display()));
    user.env("MAYFLY_URL", URL).env("MAYFLY_API_KEY", rig.api().key);
    user
}

fn example(rig: &Rig, path: &str) -> Command {
    as_a_user(rig, format!("{EXAMPLES}/{path}"))
}

#[test]
fn a_pull_requests_job_keeps_a_snapshot_only_if_it_fails() {
    let rig = Rig::start(&[]);
    let api = rig.api();
    let key = mayfly(&rig, &["key", "create", "--role", "member"]);
    write_files(&rig.scratch, &[("test.sh", "sleep 3000 >/dev/null 2>&1 & echo $CI >evidence; exit $1")]);
    let job = |status| {
        outcome(example(&rig, "pull-request/ci.sh").env("MAYFLY_API_KEY", &key).args(["7", "sh", "test.sh", status]))
    };
    let (code, said, why) = job("0");
    assert_eq!(code, 0, "{why}");
    assert_eq!(api.list("/v1/snapshots").len(), 0, "{why}");
    assert_contains(&said, "destroyed (requested)");

    let (code, said, why) = job("3");
    assert_eq!(code, 3, "{why}");
    let [snapshot] = &api.list("/v1/snapshots")[..] else { panic!("there is not one snapshot") };
    assert_eq!(snapshot["owner"], "pull request 7", "{snapshot}");
    assert!(snapshot["expires_at"].is_string(), "{snapshot}");
    assert_eq!(api.list("/v1/receipts?metadata=pull_request=7").len(), 2);
    rig.assert_no_machines();

    let advice = said.lines().find_map(|line| line.split_once("To look around: ")).unwrap().1;
    let script = format!("echo 'cat evidence; pgrep -c sleep' | {advice}");
    assert_eq!(succeeded(as_a_user(&rig, "sh").args(["-c", &script])), "true\n1\n");
}

#[test]
fn the_leak_audit_is_silent_until_something_is_left_over_or_forgotten() {
    let rig = Rig::start(&[]);
    let audit = |days| outcome(example(&rig, "leak-audit/audit.py").args(["--days", days]));
    assert_eq!(audit("0"), (0, String::new(), String::new()));

    rig.api().post("/v1/volumes", json!({"name": "old", "size_mb": 16, "owner": "ada"})).expect(201);
    mayfly(&rig, &["volume", "create", "brief", "--size-mb", "16", "--expires", "1d"]);
    assert_eq!(audit("30").0, 0);
    let (code, said, _) = audit("0");
    assert_eq!(code, 1, "{said}");
    assert!(said.starts_with("forgotten: volume old of ada"), "{said}");
    assert_eq!(said.lines().count(), 1, "{said}");

    fs::create_dir(rig.data.join("machines/stray")).unwrap();
    let (code, said, _) = audit("30");
    assert_eq!(code, 1, "{said}");
    assert!(said.starts_with("orphans: directory"), "{said}");
    assert!(said.contains("stray"), "{said}");
    let (code, _, why) = outcome(example(&rig, "leak-audit/audit.py").env("MAYFLY_API_KEY", "wrong"));
    assert_eq!(code, 1, "{why}");
    assert!(why.contains("could not be audited"), "{why}");
}

#[test]
fn a_scheduled_report_reaches_its_receiver_and_a_forgery_does_not() {
    const RECEIVER: &str = "http://127.0.0.1:8700";
    let rig = Rig::start(&["--allow-outbound", "127.0.0.1/32"]);
    let api = rig.api();
    let provider = Provider::attach(&rig.api(), 10_000_000);
    let shop = Server::start(|_, wire| wire.answer("200 OK", b"40 bolts"));
    api.post("/v1/connections", json!({"name": "shop", "type": "http", "url": shop.url})).expect(201);
    let fetch = Turn::call("http_request", json!({"connection": "shop", "method": "GET", "path": "/orders?days=7"}));
    provider.script("Report", [fetch, Turn::say("Bolts sold best.")]);

    let secret = ("REPORT_SECRET", "a secret that is long enough to sign with");
    let mut receiver = example(&rig, "scheduled-report/receiver.py").envs([secret]).spawn().unwrap();
    let mut schedule = example(&rig, "scheduled-report/schedule.sh");
    succeeded(schedule.envs([secret, ("CRON", "* * * * * *")]).args(["openai", RECEIVER]));
    until("it has started a run", || !api.list("/v1/runs").is_empty());
    mayfly(&rig, &["schedule", "pause", "weekly-report"]);
    let runs = api.list("/v1/runs");
    let run = runs.iter().min_by_key(|run| run["created_at"].as_str()).unwrap()["id"].as_str().unwrap();
    until("its callback has been taken", || {
        api.list(&format!("/v1/runs/{run}/deliveries")).iter().any(|attempt| attempt["delivered"] == true)
    });
    assert_eq!(fs::read_to_string(rig.scratch.join(format!("reports/{run}.md"))).unwrap(), "Bolts sold best.\n");
    assert_eq!(shop.received()[0].line, "GET /orders?days=7");
    assert_contains(&provider.asked("Report")[1].to_string(), "40 bolts");

    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let forgery = Api::at(RECEIVER, "", None)
        .request("POST", "/")
        .header("X-Ephemeral-Signature", format!("t={now},v1={:064}", 0));
    let sent = forgery.json(&json!({"id": "forged", "status": "succeeded", "output": "lies"})).send().unwrap();
    assert_eq!(sent.status(), 401);
    assert!(!rig.scratch.join("reports/forged.md").exists());
    drop(rig);
    receiver.wait().unwrap();
}

#[test]
#[ignore = "it starts four databases: run `./dev postgres-tests`"]
fn each_test_gets_its_own_branch_of_a_seeded_postgres() {
    let Some(postgres) = Postgres::find() else { return };
    let Some(python) = given("MAYFLY_TEST_PYTHON") else { return };
    let rig = Rig::start(&[]);
    std::os::unix::fs::symlink(&postgres.0, rig.scratch.join("bin")).unwrap();

    let mut pytest = as_a_user(&rig, python);
    pytest.args(["-B", "-m", "pytest", "-p", "no:cacheprovider", "--durations=0"]);
    let (code, said, why) = outcome(pytest.arg(format!("{EXAMPLES}/postgres-branches")));
    eprintln!("{said}");
    assert_eq!(code, 0, "{why}");
    assert!(said.contains("3 passed"), "{why}");
    let actions = column(&rig.api().get("/v1/events").expect(200), "action");
    assert_eq!(actions.iter().filter(|action| *action == "database.destroyed").count(), 4, "{actions:?}");
    assert_eq!(rig.api().list("/v1/kept").len(), 0);
    rig.assert_no_machines();
}

#[test]
fn generated_clients_move_files_follow_streams_and_start_runs() {
    let rig = Rig::start(&[]);
    let Some(python) = given("MAYFLY_TEST_PYTHON") else { return };
    let Some(node_tools) = given("MAYFLY_TEST_NODE") else { return };
    let provider = Provider::attach(&rig.api(), 1_000_000);
    let count = Turn::call("write_file", json!({"path": "/output/count", "content": "three words"}));
    write_files(&rig.scratch, &[("bin/python", &format!("#!/bin/sh\nexec {python:?} \"$@\""))]);
    let modules = node_tools.parent().unwrap();
    let prepare =
        format!("chmod +x bin/python; ln -s {modules:?} .; cp {EXAMPLES}/generated-clients/* .; ./generate.sh");
    let shell = |script: &str| {
        let path = std::env::var("PATH").unwrap();
        succeeded(as_a_user(&rig, "sh").args(["-ec", &format!("PATH=$PWD/bin:{path}; {script}")]))
    };
    shell(&prepare);

    let typescript = "npx --no -- tsc --strict --skipLibCheck --module nodenext example.mts; node example.mjs openai";
    for script in ["python example.py openai", typescript] {
        provider.script("Count", [count.clone(), Turn::say("Counted")]);
        let printed = shell(script);
        for expected in ["event: ended", "three words", " 00 ff", "read back 00ff"] {
            assert_contains(&printed, expected);
        }
        assert_contains(&provider.asked("Count").pop().unwrap().to_string(), "/input/words.txt (13 B");
    }
    rig.assert_no_machines();
}
