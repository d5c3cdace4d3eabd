//! A release stores one of everything. Today's build takes it over and uses it, and then hands it back.

use std::path::{Path, PathBuf};

use mayfly_qemu_tests::{Api, Internet, Rig, Sandbox, assert_contains, program, succeeded};
use serde_json::{Value, json};

use crate::data::inventory::{
    ANSWER, Inventory, RESOURCE_HEADER, ReleasedHost, SANDBOX_SECRET, assert_connection_works, assert_schedule_runs,
    create_volume_once, mayfly, sandbox, store_everything,
};
use crate::data::readings::read_everything;
use crate::release::released_programs;
use crate::subset::losses;

#[test]
#[ignore = "needs a released build: ./dev compat-tests"]
fn all_that_a_release_stored_works_after_an_upgrade_and_after_going_back() {
    let Some(released) = released_programs() else { return };
    let Some(mut host) = ReleasedHost::start(&released) else { return };
    let inventory = store_everything(&host);
    let archives = Archives::write(&host.rig, &inventory);
    let before_upgrade = read_with_running(&host.rig, &inventory);

    eprintln!("Upgrading to today's build");
    switch_programs(&mut host.rig, None);
    assert_nothing_lost(&before_upgrade, &read_with_running(&host.rig, &inventory));
    use_everything(&host, &inventory, 2);
    use_released_cli(&host.rig, &released, &inventory);

    eprintln!("Restoring the archives on other hosts");
    on_another_host(|| restore_backup(&archives, &inventory));
    on_another_host(|| import_exports(&archives));

    eprintln!("Going back to the release");
    // The release is now to read packs that today's build wrote.
    mayfly(&host.rig, &["store", "tier", "--unused", "0"]);
    let before_going_back = read_with_running(&host.rig, &inventory);
    switch_programs(&mut host.rig, Some(released));
    assert_nothing_lost(&read_with_running(&host.rig, &inventory), &before_going_back);
    use_everything(&host, &inventory, 3);

    eprintln!("Upgrading again, and disposing of the sandboxes");
    switch_programs(&mut host.rig, None);
    destroy_sandboxes(&host, &inventory);
}

fn read_with_running(rig: &Rig, inventory: &Inventory) -> Value {
    let mut readings = read_everything(rig, inventory);
    let running = sandbox(&rig.api(), &inventory.running);
    readings["running"] = running.get("").expect(200);
    readings
}

/// Today's replies may have more fields than the release's, whichever of them came first.
#[track_caller]
fn assert_nothing_lost(released: &Value, today: &Value) {
    let losses = losses(released, today);
    assert!(losses.is_empty(), "today's build differs from the release:\n  {}", losses.join("\n  "));
}

/// Replaces the supervisor, and checks that the next one adopts the running sandbox's VMM.
#[track_caller]
fn switch_programs(rig: &mut Rig, programs: Option<PathBuf>) {
    let vmms = rig.vmms();
    assert_eq!(vmms.len(), 1);
    rig.stop();
    rig.programs = programs;
    rig.serve();
    assert_eq!(rig.vmms(), vmms);
    rig.assert_clean();
}

/// Uses each thing, and leaves it as it was, but for one more count in the running and the hibernated sandbox.
fn use_everything(host: &ReleasedHost, inventory: &Inventory, next_count: u64) {
    let api = host.rig.api();
    let running = sandbox(&api, &inventory.running);
    assert_resumed(&running, next_count);
    assert_connection_works(&running, &host.internet);
    assert_eq!(running.sh("curl --silent web.test"), "hello");
    assert!(!running.succeeds("curl --silent --max-time 5 other.test"), "its network policy is lost");
    assert_resumed_and_destroy(&running.fork(), next_count + 1);

    let hibernated = sandbox(&host.rig.api_with(&inventory.sandbox_key), &inventory.hibernated);
    assert_resumed(&hibernated, next_count);
    assert_connection_works(&hibernated, &host.internet);
    sandbox(&api, &inventory.hibernated).hibernate();

    assert_eq!(api.get(&format!("/v1/snapshots/{}", inventory.remote_snapshot)).expect(200)["location"], "remote");
    use_saved_state(&api, inventory);

    let tenant = host.rig.api_with(&inventory.tenant_key);
    tenant.with_volume("notes", false).destroy();
    tenant.get("/v1/volumes/data").expect(404);
    assert_eq!(create_volume_once(&api).expect(201)["name"], "once");

    let [balance_before, _] = api.credits();
    assert_schedule_runs(&api);
    let [balance_after, _] = api.credits();
    assert!(balance_after < balance_before);
    mayfly_qemu_tests::until("only the running sandbox has a VMM", || host.rig.vmms().len() == 1);
    assert_store_is_whole(&host.rig);
}

/// Uses the snapshots, the volume and the template, which a backup holds too.
fn use_saved_state(api: &Api, inventory: &Inventory) {
    assert_resumed_and_destroy(&api.restore(&inventory.snapshot), 3);
    assert_resumed_and_destroy(&api.restore(&inventory.remote_snapshot), 2);
    assert_volume_has_its_data(api);

    // A template is baked again for a new guest-init. Either way its server must be running.
    let warm = api.create(json!({"template": "warm"}));
    assert_eq!(warm.sh("echo asked >/run/in; until [ -s /log ]; do sleep 0.1; done; cat /log"), "asked");
    warm.destroy();
}

/// Checks the program's memory against its volume, and the sandbox's disk and variables.
#[track_caller]
fn assert_resumed(sandbox: &Sandbox, next_count: u64) {
    assert_eq!(sandbox.count(), next_count);
    assert_eq!(sandbox.sh("cat /file; echo $PLAIN $TOKEN"), format!("written\nvalue {SANDBOX_SECRET}"));
}

#[track_caller]
fn assert_resumed_and_destroy(sandbox: &Sandbox, next_count: u64) {
    assert_resumed(sandbox, next_count);
    sandbox.destroy();
}

#[track_caller]
fn assert_volume_has_its_data(api: &Api) {
    let reader = api.with_volume("data", true);
    assert_eq!(reader.sh("cat /mnt/data/log"), "1\n2");
    reader.destroy();
}

#[track_caller]
fn assert_store_is_whole(rig: &Rig) {
    assert_eq!(rig.api().post("/v1/store/verify", Value::Null).expect(200)["damaged"], json!([]));
    rig.assert_clean();
}

/// The released CLI must understand today's replies to every kind of thing that is stored.
fn use_released_cli(rig: &Rig, released: &Path, inventory: &Inventory) {
    let cli = |line: &str| {
        let arguments: Vec<_> = line.split(' ').collect();
        succeeded(&mut rig.cli_from(&released.join("mayfly"), &arguments))
    };
    for (line, expected) in [
        ("run -- echo hello", "hello"),
        (&format!("exec {} -- cat /file", inventory.running), "written"),
        ("ls", &inventory.hibernated),
        (&format!("receipt {}", inventory.destroyed), &inventory.destroyed),
        ("snapshot ls", &inventory.snapshot),
        ("volume ls", "asleep"),
        ("template ls", "warm"),
        ("template builds", &inventory.build),
        ("repo ls", "shop"),
        ("kept", &inventory.remote_snapshot),
        ("key ls", "admin"),
        ("org ls", "tenant"),
        ("connection ls", "api"),
        ("model ls", "openai"),
        ("credits ledger", "granted"),
        ("workflow ls", "answer"),
        ("schedule ls", "leap-day"),
        ("agent ls", &inventory.run),
        (&format!("agent cat {}", inventory.output_file), ANSWER),
        ("usage", &inventory.destroyed),
        ("events", &inventory.destroyed),
        ("audit", "Clean"),
    ] {
        assert_contains(&cli(line), expected);
    }
}

/// Today's build must be able to release every resource that the release made.
fn destroy_sandboxes(host: &ReleasedHost, inventory: &Inventory) {
    let api = host.rig.api();
    sandbox(&api, &inventory.running).destroy();
    sandbox(&api, &inventory.hibernated).destroy();
    let request = host.internet.requests().pop().unwrap();
    assert!(request.headers.iter().any(|header| header.ends_with(RESOURCE_HEADER)), "{request:?}");

    sandbox(&api, &inventory.destroyed).delete("?snapshots=delete").expect(200);
    assert_eq!(host.bucket.objects(), [""; 0]);
    host.rig.assert_no_machines();
    host.rig.assert_clean();
}

/// The files that the released CLI wrote.
struct Archives {
    backup: PathBuf,
    master_key: PathBuf,
    snapshot: PathBuf,
    volume: PathBuf,
}

impl Archives {
    fn write(rig: &Rig, inventory: &Inventory) -> Self {
        let write = |command: &[&str], name: &str| {
            succeeded(rig.cli(command).arg(name));
            rig.scratch.join(name)
        };
        Self {
            backup: write(&["backup"], "backup.tar.zst"),
            master_key: write(&["backup", "--key"], "master.key"),
            snapshot: write(&["snapshot", "export", &inventory.snapshot], "snapshot.tar.zst"),
            volume: write(&["volume", "export", "data"], "volume.tar.zst"),
        }
    }
}

/// A rig moves its thread into its own network namespace, so a second rig needs a second thread.
fn on_another_host(work: impl FnOnce() + Send) {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap());
}

fn restore_backup(archives: &Archives, inventory: &Inventory) {
    let mut rig = Rig::empty(&[]);
    let internet = Internet::attach(&rig);
    let mut restore = rig.command(program("mayflyd"));
    restore.arg("restore").arg(&archives.backup).arg("--data-dir").arg(&rig.data);
    restore.arg("--master-key-file").arg(&archives.master_key).args(["--outside-resources", "abandon"]);
    succeeded(&mut restore);
    std::fs::write(rig.data.join("admin.key"), &inventory.admin_key).unwrap();
    rig.serve();

    let api = rig.api();
    assert_eq!(sandbox(&api, &inventory.running).await_receipt()["reason"], "host_rebooted");
    // A restore changes some expiries and pauses the schedules, so here it is enough that all of it can be read.
    read_everything(&rig, inventory);

    let hibernated = sandbox(&api, &inventory.hibernated);
    assert_resumed(&hibernated, 2);
    assert_connection_works(&hibernated, &internet);
    use_saved_state(&api, inventory);
    assert_store_is_whole(&rig);
}

fn import_exports(archives: &Archives) {
    let rig = Rig::start(&[]);
    let snapshot = mayfly(&rig, &["snapshot", "import", archives.snapshot.to_str().unwrap()]);
    assert_resumed_and_destroy(&rig.api().restore(&snapshot), 3);

    mayfly(&rig, &["volume", "import", archives.volume.to_str().unwrap()]);
    assert_volume_has_its_data(&rig.api());
    assert_store_is_whole(&rig);
}
