//! Appliances as the hosts of a fleet. Image 2 is a good update, and image 3 has a guest that cannot boot.

use std::process::{Command, Output};

use mayfly_qemu_tests::appliance::{Bus, Lab, Login, Netboot};
use mayfly_qemu_tests::{Api, Bucket, Centre, JOIN_PORT, URL, assert_contains, program, until};
use serde_json::{Value, json};

/// The configuration with which a host of this name joins.
fn joining(api: &Api, hostname: &str) -> String {
    let token = api.post("/v1/join-tokens", json!({})).expect(200)["token"].clone();
    let address = format!("{}:{JOIN_PORT}", Lab::ADDRESS);
    format!("hostname = '{hostname}'\n[supervisor]\npool = 'off'\njoin_address = '{address}'\njoin_token = {token}")
}

fn await_ready(api: &Api, hosts: usize) {
    let ready = || api.list("/v1/hosts").iter().filter(|host| host["status"] == "ready").count();
    until("the hosts are ready", || ready() == hosts);
}

fn mayfly(api: &Api, arguments: &[&str]) -> Output {
    let mut command = Command::new(program("mayfly"));
    command.args(arguments).env_clear().env("MAYFLY_URL", URL).env("MAYFLY_API_KEY", &api.key);
    command.output().unwrap()
}

fn status_of(api: &Api, host: &str) -> Value {
    serde_json::from_slice(&mayfly(api, &["--on-host", host, "host", "status", "--json"]).stdout).unwrap()
}

#[test]
#[ignore = "boots the appliance"]
fn a_blank_machine_netboots_joins_and_runs_a_sandbox_that_was_asked_of_the_fleet_and_can_be_a_control_plane() {
    let mut lab = Lab::open();
    let Some(centre) = Centre::start(&lab.path(""), Lab::ADDRESS, &[], None) else { return };
    let api = Api::new(&centre.key, None);
    lab.serve_pxe(&Lab::image("1").join("netboot"));
    let joined = joining(&api, "blank");
    lab.offer("default", &joined);
    lab.sign("default");

    let mut server = lab.server("SN-1", Netboot::Pxe, Vec::new());
    server.power_on();
    let login = server.login(&lab.key);
    login.refused(&["ls"], "key");
    await_ready(&api, 1);

    let sandbox = api.create(json!({}));
    assert_eq!(sandbox.created["host"], "blank");
    assert_eq!(sandbox.sh("echo $((6 * 7))"), "42");
    assert_eq!(sandbox.destroy()["status"], "destroyed");
    assert_eq!(status_of(&api, "blank")["booted_from"], "network");
    until("the audit is clean", || mayfly(&api, &["audit"]).status.success());

    // The same machine becomes a control plane too. Its admin key is then an operator's of the fleet.
    let control = format!(
        "[control]\nmaster_key = '{}'\npostgres_url = 'postgresql://mayfly@{address}/postgres'\n\
         s3_url = 'http://{address}:8333/cold/tier'\ns3_access_key_id = 'mayfly'\ns3_secret_access_key = '{}'",
        centre.master_key(),
        Bucket::SECRET,
        address = Lab::ADDRESS,
    );
    let config = lab.config(&format!("{joined}\n{control}"));
    let as_operator = Login {
        key: api.key.clone(),
        url: login.url.clone(),
        fingerprint: login.fingerprint.clone(),
        home: login.home.clone(),
    };
    as_operator.run(&["host", "config", login.file("control.toml", &config)]);
    let on_appliance = Login { url: format!("{}:8443", login.url), ..login };
    until("its control plane answers", || on_appliance.cli(&["fleet", "ls"]).output().unwrap().status.success());
    assert_eq!(on_appliance.run(&["run", "--", "echo", "through it"]), "through it");
}

#[test]
#[ignore = "boots two appliances five times in all"]
fn a_rolling_update_stops_at_the_first_host_that_fails_its_trial() {
    let lab = Lab::open();
    let Some(centre) = Centre::start(&lab.path(""), Lab::ADDRESS, &[], None) else { return };
    let api = Api::new(&centre.key, None);
    let mut servers = ["one", "two"].map(|name| {
        let mut server = lab.server(name, Netboot::Never, vec![lab.medium(name, Bus::Virtio)]);
        server.configure(&joining(&api, name));
        server.power_on();
        server
    });
    for server in &mut servers {
        server.login(&lab.key);
    }
    await_ready(&api, 2);
    let bundle = |version: &str| Lab::image(version).join("update.tar").to_str().unwrap().to_owned();
    let draining = || Vec::from_iter(api.list("/v1/hosts").iter().map(|host| host["draining"] == true));

    let failed = mayfly(&api, &["fleet", "update", &bundle("3")]);
    let said = String::from_utf8_lossy(&failed.stderr);
    assert_contains(&said, "stopped at host one");
    assert_contains(&said, "version 3 failed, and the host went back to 1");
    assert_eq!(draining(), [true, false]);
    assert_eq!(status_of(&api, "two")["installed"].as_array().unwrap().len(), 1);

    let passed = mayfly(&api, &["fleet", "update", "--only", "two", &bundle("2")]);
    assert!(passed.status.success(), "{passed:?}");
    assert_eq!(status_of(&api, "two")["version"], "2");
    assert_eq!(api.create(json!({})).created["host"], "two");
}
