//! The keys of the supervisor's configuration file, and their defaults.

use std::fs;
use std::path::Path;
use std::process::Command;

use mayfly_qemu_tests::{program, succeeded};
use serde_json::Value;

use crate::release::Release;
use crate::subset::losses;

const DEFAULTS_FILE: &str = "default-settings.toml";
const EXAMPLE_FILE: &str = "every-setting.toml";

/// A value for each setting that is absent or empty by default. Nothing that it names is opened or called.
const OPTIONAL_SETTINGS: &str = r#"
admin_key_sha256 = "0000000000000000000000000000000000000000000000000000000000000000"
allow_guest_egress = ["192.168.77.0/24"]
allow_outbound = ["192.168.77.0/24"]
ca_file = "/etc/mayfly/ca.pem"
dns = ["203.0.113.53"]
dns_search = ["web.test"]
guest_dir = "/usr/lib/mayfly/guest"
insecure_registry = ["registry.web.test:5000"]
master_key_file = "/etc/mayfly/master.key"
no_proxy = ["web.test"]
preview_suffix = "mayfly.test"
proxy = "http://proxy.web.test:3128"
public_url = "https://mayfly.test"
registry_mirror = ["docker.io=registry.web.test:5000"]
s3_access_key_id = "example"
s3_secret_access_key = "example"
s3_url = "https://s3.web.test/bucket/prefix"
slot_range = "10.44.0.0/16"
template_alias = ["default=base"]
tls_cert = "/etc/mayfly/cert.pem"
tls_key = "/etc/mayfly/key.pem"
uid_base = 200000
"#;

/// The settings that `mayflyd config` prints for a file with this text.
fn resolve(mayflyd: &Path, text: &str) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    succeeded(Command::new(mayflyd).env_clear().args(["config", "--config"]).arg(file.path()))
}

fn parse(text: &str) -> Value {
    toml::from_str(text).unwrap()
}

pub fn record(release: &Release, programs: &Path) {
    let mayflyd = programs.join("mayflyd");
    release.write(DEFAULTS_FILE, &resolve(&mayflyd, ""));
    release.write(EXAMPLE_FILE, &resolve(&mayflyd, OPTIONAL_SETTINGS));
}

#[test]
fn every_released_setting_keeps_its_default() {
    let today = parse(&resolve(&program("mayflyd"), ""));
    for release in Release::all() {
        let released = parse(&release.read(DEFAULTS_FILE));
        // A list that gains an item is another default too.
        let changed = released.as_object().unwrap().iter().filter(|(key, default)| today[key] != **default);
        let breaks: Vec<_> =
            changed.map(|(key, default)| format!("{key} was {default}, and is {}", today[key])).collect();
        release.assert_unbroken("defaults", &breaks);
    }
}

#[test]
fn a_file_with_every_released_setting_means_the_same() {
    for release in Release::all() {
        let file = release.read(EXAMPLE_FILE);
        let today = resolve(&program("mayflyd"), &file);
        release.assert_unbroken("settings", &losses(&parse(&file), &parse(&today)));
    }
}
