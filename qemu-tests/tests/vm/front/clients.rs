//! Other platforms' clients, unmodified.

use mayfly_qemu_tests::{Rig, URL};

#[test]
fn the_pandastack_client_works() {
    let rig = Rig::start(&["--template-alias", "code-interpreter=base"]);
    let Some(mut python) = rig.python() else { return };
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/python/pandastack_client.py"));
    let output = python.env("PANDASTACK_API", URL).env("PANDASTACK_API_KEY", rig.api().key).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    rig.assert_no_machines();
}
