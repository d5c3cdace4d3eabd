//! `mayfly up` of a directory, day after day.

use mayfly_qemu_tests::{Api, Forge, Internet, Rig, assert_contains, succeeded, write_files};
use serde_json::{Value, json};

use crate::support::cli::{at_home, mayfly, new_person, outcome, up};
use crate::support::hosts::stored;
use crate::support::json::column;

const DEFINITION: &str = r#"{
    "build": {"dockerfile": "Dockerfile", "context": ".."}, "remoteUser": "user",
    "initializeCommand": "echo MADE=1 >.env", "runArgs": ["--env-file", ".env"],
    "onCreateCommand": "echo create >>~/runs; mkdir built; echo kept >built/file",
    "updateContentCommand": "echo update >>~/runs",
    "postCreateCommand": "echo post >>~/runs"
}"#;

/// Makes the repository `main`, and its linked worktree `tree` with an uncommitted change.
fn make_worktree(rig: &Rig) {
    let files = [
        (".devcontainer/devcontainer.json", DEFINITION),
        (".devcontainer/Dockerfile", "FROM mayfly/base\nCOPY tool.conf /\n"),
        (".gitignore", "built\n.env\n"),
        ("tool.conf", ""),
        ("requirements.txt", ""),
        ("mine", "1\n"),
        ("theirs", "1\n"),
        ("both", "1\n"),
        ("gone", ""),
    ];
    write_files(&rig.scratch.join("main"), &files);
    let script = "git config --global user.name a; git config --global user.email a@b.test
        cd main; git init -q; git add .; git commit -qm first; git worktree add -qb feature ../tree
        cd ../tree; echo uncommitted >>theirs; touch -d @1700000000 theirs";
    succeeded(&mut at_home(rig, script));
}

#[test]
#[ignore = "it runs several builds: run `./dev build-tests`"]
fn up_returns_to_its_environment_with_the_new_source_and_the_work_is_its_owners_alone() {
    let rig = Rig::start(&[]);
    let api = rig.api();
    let first_size = stored(&rig);
    make_worktree(&rig);
    let here = |script: &str| succeeded(&mut at_home(&rig, &format!("cd tree; {script}")));
    let runs = "echo $(cat ~/runs)";

    let (first, _) = up(&rig, &["./tree"]);
    assert_eq!(
        first.sh("git status --short --branch; git log --format=%s; stat -c %Y theirs"),
        "## feature\n M theirs\nfirst\n1700000000"
    );
    assert_eq!(first.sh(&format!("{runs} $MADE")), "create update post 1");
    first.hibernate();
    let (again, log) = up(&rig, &["./tree"]);
    assert_eq!(json!([again.id, again.created["status"], log]), json!([first.id, "running", ""]));

    first.sh("echo there | tee -a theirs >both; head -c 99 /dev/urandom >binary");
    here("echo 2 | tee mine >both; git rm -q gone; git commit -qm second mine gone");
    let (again, log) = up(&rig, &["./tree"]);
    assert_eq!(again.id, first.id);
    assert!(log.contains("Only the source has changed") && !log.contains("Starting a builder"));
    assert_contains(again.created["warnings"][0].as_str().unwrap(), "both has changed both here and there");
    assert_eq!(
        first.sh("cat mine both built/file .env; git log -1 --format=%s; [ ! -e gone ]"),
        "2\nthere\nkept\nMADE=1\nsecond"
    );
    assert_eq!(first.sh(runs), "create update post update");

    let (fresh, log) = up(&rig, &["./tree", "--new"]);
    assert_eq!(log, "");
    assert_eq!(fresh.sh("cat mine both built/file; git status --short"), "2\n2\nkept\n M both\n M theirs");
    assert_eq!(fresh.sh(runs), "create update post update");
    fresh.destroy();

    here(&format!("git checkout -q both; $0 diff --patch {} | git apply", first.id));
    assert_eq!(here("cat theirs both; md5sum <binary").trim(), first.sh("cat theirs both; md5sum <binary"));

    let name = first.created["template"].as_str().unwrap();
    let cache = format!("mayfly-private-cache.{name}");
    let member = rig.api_with(&mayfly(&rig, &["key", "create"]));
    assert!(!column(&member.get("/v1/templates").expect(200), "name").contains(&name.into()));
    for refused in [
        member.post("/v1/sandboxes", json!({"template": name})),
        member.post("/v1/environments", json!({"build": api.list("/v1/templates/builds")[0]["id"]})),
        member.get(&format!("/v1/environments/{}/patch", first.id)),
        member.post("/v1/sandboxes", json!({"volumes": [{"name": cache}]})),
        member.post("/v1/volumes", json!({"name": "copy", "from_volume": cache})),
        member.get(&format!("/v1/volumes/{cache}/export")),
    ] {
        refused.refused(403, "forbidden", "key");
    }

    here("echo requests >requirements.txt");
    let (changed, log) = up(&rig, &["./tree"]);
    assert_contains(&log, "The image has not changed");
    assert_contains(changed.created["warnings"][0].as_str().unwrap(), &format!("{} is still there", first.id));
    assert_eq!(changed.sh(runs), "create update post");

    mayfly(&rig, &["rm", &first.id, &changed.id]);
    assert_eq!(api.list("/v1/volumes").len(), 0);
    api.get(&format!("/v1/templates/{name}")).expect(404);
    assert_eq!(stored(&rig), first_size);
    rig.assert_clean();
}

#[test]
#[ignore = "it waits for an environment to be reaped: run `./dev build-tests`"]
fn a_part_of_a_repository_is_warned_of_and_its_prebuild_goes_when_it_is_reaped() {
    let rig = Rig::start(&["--reconcile-seconds", "1"]);
    write_files(&rig.scratch, &[("main/part/file", "")]);
    succeeded(&mut at_home(&rig, "git init -q main"));

    let (code, id, log) = outcome(&mut rig.cli(&["up", "./main/part", "--ephemeral", "--ttl", "1"]));

    assert_eq!(code, 0, "{log}");
    assert_contains(&log, "so the environment has no git history");
    assert_contains(&log, &format!("mayfly ssh user@{}", id.trim()));
    mayfly_qemu_tests::until("the prebuild is gone", || !mayfly(&rig, &["template", "ls"]).contains("up-part"));
    rig.assert_clean();
}

#[test]
#[ignore = "it builds three templates: run `./dev build-tests`"]
fn developers_build_dockerfiles_and_share_a_repositorys_prebuild_but_not_their_environments() {
    let rig = Rig::start(&[]);
    let internet = Internet::attach(&rig);
    let forge = Forge::attach(&rig, &internet, json!({}));
    let ada = new_person(&rig, "ada", &[]);
    let bob = new_person(&rig, "bob", &[]);
    let run_as = |person: &Api, arguments: &[&str]| {
        let printed = succeeded(rig.cli(&[&["--json"], arguments].concat()).env("MAYFLY_API_KEY", &person.key));
        serde_json::from_str::<Value>(&printed).unwrap()
    };

    let definition = r#"{"build": {"dockerfile": "Dockerfile"}, "postCreateCommand": "cat /built >made"}"#;
    let dockerfile = "FROM mayfly/base\nRUN echo built >/built\n";
    let files = [(".devcontainer/devcontainer.json", definition), (".devcontainer/Dockerfile", dockerfile)];
    forge.push("refs/heads/main", &files);

    let adas = ada.sandbox(run_as(&ada, &["up", "shop"]));
    let bobs = bob.sandbox(run_as(&bob, &["up", "shop"]));
    assert_eq!([adas.sh("cat made"), bobs.sh("cat made")], ["built"; 2]);
    assert_eq!([&adas.created["owner"], &bobs.created["owner"]], ["ada", "bob"]);
    assert_eq!(adas.created["template_digest"], bobs.created["template_digest"]);
    bob.get(&adas.path("")).expect(404);

    let directory = forge.work.to_str().unwrap();
    let of_directory = ada.sandbox(run_as(&ada, &["up", directory]));
    assert_eq!(of_directory.sh("cat made"), "built");
    bob.post("/v1/sandboxes", json!({"template": of_directory.created["template"]})).expect(403);

    run_as(&bob, &["template", "build", "tools", &format!("{directory}/.devcontainer")]);
    assert_eq!(ada.create(json!({"template": "tools"})).sh("cat /built"), "built");
    ada.delete("/v1/templates/tools").refused(403, "forbidden", "belongs to bob");
    rig.assert_clean();
}
