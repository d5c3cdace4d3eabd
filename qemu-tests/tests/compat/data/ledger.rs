//! Opens a release's recorded ledger, and reads all of it back.
//!
//! Only the ledger and its master key are recorded. The chunks and volumes that it names would take hundreds of
//! megabytes, so nothing is resumed from it. Its keys were made for the recording, and have never guarded anything.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use mayfly_qemu_tests::{Internet, Rig};
use serde_json::{Value, json};

use crate::data::dump::dump;
use crate::data::inventory::{
    Inventory, RETENTION_FLAGS, ReleasedHost, assert_connection_works, sandbox, store_everything,
};
use crate::data::readings::read_everything;
use crate::release::Release;
use crate::subset::losses;

const LEDGER_FILE: &str = "ledger.sql";
const MASTER_KEY_FILE: &str = "ledger-master-key.txt";
const INVENTORY_FILE: &str = "ledger-inventory.json";
const READINGS_FILE: &str = "ledger-readings.json";

pub fn record(release: &Release, host: &mut ReleasedHost) {
    let inventory = store_everything(host);
    let mut readings = read_everything(&host.rig, &inventory);
    host.rig.stop();
    // A volume's size is read from its file, which is not recorded.
    for volume in readings["tenant"]["/v1/kept"].as_array_mut().unwrap() {
        volume.as_object_mut().unwrap().remove("size_bytes");
    }

    let data = &host.rig.data;
    let readings: Value = serde_json::from_str(&anonymize(&readings.to_string(), data)).unwrap();
    release.write(LEDGER_FILE, &anonymize(&dump(&data.join("ledger.db")), data));
    release.write(MASTER_KEY_FILE, &fs::read_to_string(data.join("master.key")).unwrap());
    release.write_json(INVENTORY_FILE, &inventory, 1);
    release.write_json(READINGS_FILE, &readings, 1);
}

/// Replaces what would tell of the machine that made the recording.
fn anonymize(text: &str, data: &Path) -> String {
    let processors = fs::read_to_string("/proc/cpuinfo").unwrap();
    let processor = processors.lines().find_map(|line| line.strip_prefix("model name\t: ")).unwrap();
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    text.replace(data.to_str().unwrap(), "/var/lib/mayfly")
        .replace(processor.trim(), "Example processor")
        .replace(kernel.trim(), "6.12.0-example")
        .replace(boot_id.trim(), "00000000-0000-4000-8000-000000000000")
}

/// Starts a supervisor on the recorded ledger, and checks all that it holds. `programs` is as in [`Rig::programs`].
pub fn assert_opens_whole(release: &Release, programs: Option<&Path>) {
    let inventory: Inventory = release.read_json(INVENTORY_FILE);
    let mut rig = Rig::empty(RETENTION_FLAGS.as_flattened());
    rig.programs = programs.map(Into::into);
    // A round of the reconciler would find that the files are missing.
    rig.flags.extend(["--reconcile-seconds", "86400"].map(Into::into));
    let internet = Internet::attach(&rig);
    install(release, &inventory, &rig.data);
    rig.serve();

    let readings = read_everything(&rig, &inventory);
    release.assert_unbroken("ledger", &losses(&release.read_json(READINGS_FILE), &readings));

    let api = rig.api();
    assert_eq!(sandbox(&api, &inventory.running).await_receipt()["reason"], "host_rebooted");
    assert_connection_works(&api.create(json!({"connections": ["api"]})), &internet);
}

/// Fills an empty data directory. It gets an instance id of its own, so the recorded resources name nothing that exists.
fn install(release: &Release, inventory: &Inventory, data: &Path) {
    let ledger = rusqlite::Connection::open(data.join("ledger.db")).unwrap();
    ledger.execute_batch(&release.read(LEDGER_FILE)).unwrap();

    fs::write(data.join("admin.key"), &inventory.admin_key).unwrap();
    fs::write(data.join("master.key"), release.read(MASTER_KEY_FILE)).unwrap();
    fs::set_permissions(data.join("master.key"), fs::Permissions::from_mode(0o600)).unwrap();
}

#[test]
fn every_released_ledger_is_read_back_whole() {
    for release in Release::all() {
        assert_opens_whole(&release, None);
    }
}
