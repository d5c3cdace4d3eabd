//! Rigs that start with `base` baked. The bake is made once for each build, in a data directory that they all copy.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rusqlite::config::DbConfig;

use crate::host::rig::{Rig, SCRATCH};
use crate::support::process::{program, succeeded};

impl Rig {
    /// A rig that has `base` baked already, and whose supervisor has not been started.
    pub fn seeded(flags: &[&str]) -> Self {
        let lock = File::create(Path::new(SCRATCH).join("mayfly-seed.lock")).unwrap();
        lock.lock().unwrap();
        let seed = current_seed();

        let rig = Self::empty(flags);
        // The store's files never change, so they can be shared.
        succeeded(Command::new("cp").arg("-al").arg(seed.join("store")).arg(&rig.data));
        for name in ["admin.key", "master.key", "ledger.db", "ledger.db-wal"] {
            fs::copy(seed.join(name), rig.data.join(name)).unwrap();
        }
        rig
    }
}

/// Gives a stopped supervisor's data directory with one bake in it, and makes it if this build has none yet.
fn current_seed() -> PathBuf {
    let built = ["mayflyd", "guest/initramfs"].map(|name| fs::metadata(program(name)).unwrap().mtime());
    let stamp = format!("{:?} {built:?}", program("mayflyd"));
    let seed = Path::new(SCRATCH).join("mayfly-seed");
    if fs::read_to_string(seed.join("stamp")).is_ok_and(|found| found == stamp) {
        return seed;
    }

    let mut rig = Rig::empty(&[]);
    rig.serve();
    rig.create().destroy();
    rig.stop();
    erase_history(&rig.data.join("ledger.db"));

    if seed.exists() {
        fs::remove_dir_all(&seed).unwrap();
    }
    fs::write(rig.data.join("stamp"), stamp).unwrap();
    fs::rename(&rig.data, &seed).unwrap();
    seed
}

/// Removes the records of the sandbox that caused the bake.
fn erase_history(ledger: &Path) {
    let db = rusqlite::Connection::open(ledger).unwrap();
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true).unwrap();
    db.execute_batch("DELETE FROM resources; DELETE FROM sandboxes; DELETE FROM usage; DELETE FROM events").unwrap();
    db.execute_batch("DELETE FROM settings WHERE name = 'expiry_watch'").unwrap();
}
