//! The names of the built-in templates.

use mayfly_qemu_tests::{Api, Rig};
use serde_json::Value;

use crate::interfaces::schema::items;
use crate::release::Release;
use crate::subset::losses;

const FILE: &str = "templates.json";

/// Every name that a create can give on a new host. A name may become an alias, so the two are not told apart.
fn names(api: &Api) -> Value {
    let mut names = Vec::new();
    for template in api.list("/v1/templates") {
        names.push(template["name"].clone());
        names.extend_from_slice(items(&template["aliases"]));
    }
    names.into()
}

/// The supervisor behind `api` must have built no template yet.
pub fn record(release: &Release, api: &Api) {
    release.write_json(FILE, &names(api), 0);
}

#[test]
fn every_released_template_is_still_built_in() {
    let rig = Rig::start(&[]);
    let today = names(&rig.api());
    for release in Release::all() {
        release.assert_unbroken("templates", &losses(&release.read_json(FILE), &today));
    }
}
