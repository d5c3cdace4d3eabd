//! Several hosts behind one address.

mod clients;
mod faults;
mod hosts;
mod limits;

use mayfly_qemu_tests::{Fleet, Sandbox, until};

/// A lease that a test can wait out, and that a busy machine still renews.
const SHORT_LEASE: [&str; 2] = ["--lease-seconds", "8"];

fn await_saved(fleet: &Fleet, path: &str) {
    until("it is in the bucket", || fleet.api().get(path).expect(200)["survives_host_loss"] == true);
}

fn host_of(sandbox: &Sandbox) -> String {
    sandbox.get("").expect(200)["host"].as_str().unwrap().into()
}
