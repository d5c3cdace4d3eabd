//! A database on an appliance whose power is cut.

use mayfly_qemu_tests::appliance::{Bus, Lab, Netboot};
use mayfly_qemu_tests::{Postgres, assert_contains};
use serde_json::json;

const POWER_CUTS: usize = 3;

#[test]
#[ignore = "boots the appliance four times"]
fn pgbench_loses_no_commit_when_the_power_is_cut() {
    let Some(postgres) = Postgres::find() else { return };
    let lab = Lab::open();
    let mut server = lab.server("one", Netboot::Never, vec![lab.medium("DISK", Bus::Virtio)]);
    server.configure(&lab.config("[supervisor]\npool = 'off'"));
    server.power_on();
    let mut host = server.login(&lab.key);
    host.run(&["host", "add-pack", Lab::image("1").join("packs/postgresql.pack").to_str().unwrap()]);
    let url = host.run(&["db", "create", "shop", "--storage", "1G"]);
    host.api().send("PATCH", "/v1/databases/shop", json!({"always_on": true})).expect(200);
    // A client finds out that the host is gone only by asking.
    let url = format!("{url}&keepalives_idle=2&keepalives_interval=2&tcp_user_timeout=30000");
    postgres.prepare_load(&url, 1);

    for round in 0..POWER_CUTS {
        let load = postgres.start_load(&url, &lab.path("one"), round);
        server.power_cut();
        server.power_on();
        let acknowledged = load.end();
        host = server.login(&lab.key);
        postgres.assert_has(&url, &acknowledged);
        eprintln!("{} acknowledged commits were found after the cut", acknowledged.count());
    }
    postgres.assert_consistent(&url);
    assert_contains(&host.run(&["audit"]), "Clean");
}
