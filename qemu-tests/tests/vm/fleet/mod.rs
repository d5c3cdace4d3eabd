//! Several hosts behind one address.

mod clients;
mod faults;
mod hosts;
mod lazy;
mod limits;
mod volumes;

use mayfly_qemu_tests::{Fleet, Sandbox, until};

/// A lease that a test can wait out, and that a busy machine still renews.
const SHORT_LEASE: [&str; 2] = ["--lease-seconds", "8"];

fn await_saved(fleet: &Fleet, path: &str) {
    until("it is in the bucket", || fleet.api().get(path).expect(200)["survives_host_loss"] == true);
}

/// Waits until the audit is clean, and the bucket has only chunks of built-in templates.
fn await_empty_bucket(fleet: &Fleet) {
    fleet.await_clean();
    until("the bucket is empty", || fleet.centre.bucket.objects().iter().all(|path| path.contains("/system/")));
}

fn host_of(sandbox: &Sandbox) -> String {
    sandbox.get("").expect(200)["host"].as_str().unwrap().into()
}
