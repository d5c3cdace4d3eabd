//! Writes a release's folder in `qemu-tests/released`, from what its own programs say.

use mayfly_qemu_tests::given;

use crate::data::inventory::ReleasedHost;
use crate::data::ledger;
use crate::interfaces::{commands, metrics, openapi, settings, templates};
use crate::release::{Release, released_programs};

#[test]
#[ignore = "writes files: ./dev record-release COMMIT"]
fn record_a_release() {
    let Some(commit) = given("MAYFLY_RECORD_RELEASE") else { return };
    let Some(programs) = released_programs() else { return };
    let release = Release::named(commit.to_str().unwrap());
    openapi::record(&release, &programs);
    commands::record(&release, &programs);
    settings::record(&release, &programs);

    let Some(mut host) = ReleasedHost::start(&programs) else { return };
    templates::record(&release, &host.rig.api());
    metrics::record(&release, &host.rig.api());
    ledger::record(&release, &mut host);
    drop(host);

    // A recording is sound only if the release itself passes the test.
    ledger::assert_opens_whole(&release, Some(&programs));
}
