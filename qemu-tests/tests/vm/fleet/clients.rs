//! Other people's clients, unmodified, at the address of several hosts.

use mayfly_qemu_tests::{Fleet, Postgres, URL, assert_contains, succeeded, until, write_files};
use serde_json::json;

use crate::support::peers::{point_at, script};

#[test]
#[ignore = "it starts a fleet: run `./dev fleet-tests`"]
fn e2bs_sdk_and_the_pandastack_client_work_across_hosts() {
    let Some(fleet) = Fleet::start(3, &[], &["--template-alias", "code-interpreter=base"]) else { return };
    let Some(mut e2b) = script(&fleet.hub, "e2b_client") else { return };
    succeeded(point_at(&fleet.hub, &mut e2b).arg("state"));
    let Some(mut pandastack) = script(&fleet.hub, "pandastack_client") else { return };
    succeeded(pandastack.env("PANDASTACK_API", URL).env("PANDASTACK_API_KEY", fleet.api().key));
    fleet.await_clean();
}

#[test]
#[ignore = "it builds a template: run `./dev fleet-tests`"]
fn a_template_is_built_once_and_runs_anywhere_and_a_database_is_at_the_fleets_address() {
    let Some(fleet) = Fleet::start(2, &[], &[]) else { return };
    let api = fleet.api();
    write_files(&fleet.hub.scratch, &[("Dockerfile", "FROM mayfly/base\nRUN echo built >/note\n")]);
    succeeded(&mut fleet.hub.cli(&["template", "build", "noted", "."]));
    for number in 0..2 {
        let sandbox = fleet.create_on(number, json!({"template": "noted"}));
        assert_eq!(sandbox.sh("cat /note"), "built");
        sandbox.destroy();
    }
    assert_eq!(api.list("/v1/templates/builds").len(), 1);

    let postgres = Postgres::find().unwrap();
    let database = api.create_database(json!({"name": "shop"}));
    postgres.sql(&database.url, "CREATE TABLE notes AS SELECT 'seeded' AS note");
    assert_eq!(postgres.sql(&database.branch().url, "TABLE notes"), "seeded");
    assert_contains(
        &postgres.try_sql(&database.url.replace(&database.id, "nobody"), "SELECT 1").unwrap_err(),
        "password",
    );
    let user = api.create(json!({"database": "shop"}));
    let home = user.created["host"].as_str().unwrap();
    user.destroy();

    // The template follows its organization off a host that is drained.
    api.send("PUT", &format!("/v1/hosts/{home}/drain"), json!({"draining": true})).expect(200);
    api.get("/v1/templates/noted").expect(200);
    let drained = fleet.straight_to(usize::from(home == "host-2"), &api.key);
    until("it has left the host", || drained.get("/v1/templates/noted").status == 404);
    api.delete("/v1/templates/noted").expect(204);
    api.post("/v1/sandboxes", json!({"template": "noted"})).refused(404, "unknown_template", "noted");
    fleet.await_clean();
}
