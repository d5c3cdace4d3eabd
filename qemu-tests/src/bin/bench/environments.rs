//! Builds and environments: a rebuild against the first build, and `mayfly up` against a plain create.

use std::time::Duration;

use mayfly_qemu_tests::{Forge, Internet, Rig, succeeded, write_files};
use serde_json::json;

use crate::measure::{LIFECYCLE_STEPS, time_lifecycle, time_of, timed};
use crate::table::Table;

const DOCKERFILE: &str = "FROM mayfly/base AS compiler\nCOPY . /src\nRUN python -m compileall -b /src\n\n\
                          FROM mayfly/base\nCOPY --from=compiler /src/app.pyc /srv/\n";

fn report_rebuild(rig: &Rig) {
    write_files(&rig.scratch.join("app"), &[("Dockerfile", DOCKERFILE), ("app.py", "print('hello')")]);
    let build = || succeeded(&mut rig.cli(&["template", "build", "app", "app"]));
    let (version, first) = timed(build);
    let (same, again) = timed(build);
    assert_eq!(version, same);

    let first = first.as_secs_f64();
    let again = again.as_secs_f64();
    println!("`mayfly template build`: {first:.1} s; unchanged, {again:.3} s: {:.4}x", again / first);
}

/// Gives the times to the end of `mayfly up`, and to the first page from its preview URL.
fn up(rig: &Rig) -> [Duration; 2] {
    let (id, started) = timed(|| succeeded(&mut rig.cli(&["up", "shop"])));
    let sandbox = rig.api().sandbox(json!({"id": id.trim()}));
    let request = sandbox.api.request("GET", "/").header("Host", format!("8000-{}.mayfly.test", sandbox.id));
    let (page, answered) = timed(|| request.send().and_then(|reply| reply.text()));
    assert_eq!(page.ok().as_deref(), Some("hello"));
    sandbox.destroy();
    [started, started + answered]
}

pub fn report(count: usize) -> anyhow::Result<()> {
    let mut rig = Rig::empty(&["--preview-suffix", "mayfly.test"]);
    rig.serve();
    let internet = Internet::attach(&rig);
    let forge = Forge::attach(&rig, &internet, json!({}));
    let definition = json!({
        "image": "mayfly/base", "forwardPorts": [8000], "postStartCommand": "python -m http.server",
        "customizations": {"mayfly": {"ready": "curl --silent --fail localhost:8000"}},
    });
    let prebuild =
        time_of(|| forge.release(&[(".devcontainer.json", &definition.to_string()), ("index.html", "hello")]));
    println!("\nfrom a push to its prebuild: {:.1} s", prebuild.as_secs_f64());
    report_rebuild(&rig);

    let table = Table::of(count, |table| {
        table.add("plain", LIFECYCLE_STEPS, time_lifecycle(&rig, &json!({})));
        table.add("mayfly up", ["done", "first page"], up(&rig));
        Ok(())
    })?;
    table.compare("mayfly up: done", "plain: create");
    table.compare("mayfly up: first page", "plain: create");
    table.compare("mayfly up: first page", "plain: first result");
    rig.assert_clean();
    Ok(())
}
