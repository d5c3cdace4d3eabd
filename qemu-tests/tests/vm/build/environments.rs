//! Environments from repositories: webhooks, prebuilds, devcontainer.json, and `mayfly up`.

use mayfly_qemu_tests::{
    Forge, Image, Internet, Layer, Registry, Rig, Sandbox, assert_contains, succeeded, until, write_files,
};
use serde_json::{Value, json};

use crate::support::cli::{at_home, mayfly, outcome, up};
use crate::support::hosts::rig_with_registry;
use crate::support::peers::point_at;

const SECRET: &str = "the-repositorys-secret";

fn page(sandbox: &Sandbox, path: &str) -> String {
    let request = sandbox.api.request("GET", path).header("Host", format!("8000-{}.mayfly.test", sandbox.id));
    request.send().unwrap().text().unwrap()
}

/// Checks that each way into an environment has its PATH, and that the way which the docs show is its user's.
fn assert_sessions_are_the_users(rig: &Rig, environment: &Sandbox) {
    let id = &environment.id;
    let run = |script: &str| succeeded(&mut at_home(rig, script));
    let facts = "echo $(whoami) $PWD ${PATH%%:*}";
    let expected = "user /workspaces/shop /opt/x";
    assert_contains(&run(&format!("echo '{facts}' | $0 shell {id}")), expected);
    assert_contains(&run(&format!("echo '{facts}; exit' | $0 ssh user@{id} -tt")), expected);
    run(&format!(
        "$0 ssh-config >config; echo sent >note
         rsync -e 'ssh -F config' note user@{id}.mayfly:one; scp -F config note user@{id}.mayfly:two"
    ));
    assert_eq!(environment.sh("stat -c %U one two; git status --short; rm one two"), "user\nuser\n?? one\n?? two");
    let on_terminal = run(&format!("script -qec \"$0 ssh {id} 'whoami; pwd'\" /dev/null"));
    assert_contains(&on_terminal, &format!("use user@{id}\r\nroot\r\n/root"));

    let Some(mut python) = rig.python() else { return };
    let by_e2b = format!("import e2b; print(e2b.Sandbox.connect('{id}').commands.run('{facts}').stdout)");
    assert_contains(&succeeded(point_at(rig, &mut python).args(["-c", &by_e2b])), "/opt/x");
}

#[test]
fn a_push_is_prebuilt_and_up_restores_it_with_its_server_up_and_no_credential() {
    let rig = Rig::start(&["--preview-suffix", "mayfly.test"]);
    let api = rig.api();
    let internet = Internet::attach(&rig);
    let forge = Forge::attach(&rig, &internet, json!({"secrets": {"KEY": SECRET}, "branches": ["main"]}));
    let definition = json!({
        "image": "mayfly/base", "remoteUser": "user", "forwardPorts": [8000], "runArgs": ["--init", "--gpus=all"],
        "containerEnv": {"PATH": "/opt/x:${containerEnv:PATH}"},
        "onCreateCommand": format!("curl -sO {}/../greeting-1.0-py3-none-any.whl; echo $KEY; echo ${{#KEY}} >length", Forge::INDEX),
        "postStartCommand": "PYTHONPATH=$(ls *.whl) python -c 'import greeting, http.server as s; s.test(s.SimpleHTTPRequestHandler)'",
        "postAttachCommand": ["sh", "-c", "echo $KEY >/tmp/attached"],
    });
    let files = [
        (".devcontainer/devcontainer.json", &*definition.to_string()),
        ("index.html", "main"),
        (".gitignore", "length\n*.whl"),
    ];
    let build = forge.release(&files);
    assert_contains(build["warnings"][0].as_str().unwrap(), "`runArgs`");
    assert_contains(build["log"].as_str().unwrap(), "] [secret]");

    let (main, log) = up(&rig, &["shop", "--no-network"]);
    assert_eq!(log.lines().count(), 2);
    assert_eq!(main.created["template_digest"], build["digest"]);
    assert_contains(&log, "Warning: `postStartCommand` gets no secret");
    assert_eq!([page(&main, "/"), page(&main, "/length")], ["main", "22\n"]);
    assert_contains(main.created["links"][0]["url"].as_str().unwrap(), &format!("8000-{}.mayfly.test", main.id));
    until("it has attached", || main.succeeds(&format!("grep {SECRET} /tmp/attached")));
    assert_eq!(main.get("/diff").expect(200), json!({"files": [], "repositories": []}));

    assert_sessions_are_the_users(&rig, &main);

    let later = forge.push("refs/heads/main", &[]);
    assert_eq!(
        main.sh("git pull --quiet; echo $(whoami) $PWD; git rev-parse HEAD"),
        format!("user /workspaces/shop\n{later}")
    );
    let push = "git push origin HEAD:refs/heads/mine 2>&1";
    assert_contains(&main.sh(&format!("! {push}")), "`allow_push`");
    mayfly(&rig, &["repo", "set", "shop", "--allow-push", "--prebuild-forks"]);
    main.sh(push);
    assert_contains(&forge.git(&["ls-remote", "origin", "mine"]), &later);
    let plain = api.create(json!({"template": build["name"]}));
    assert_contains(&plain.sh("echo \"<$KEY>\"; ! git fetch 2>&1"), "<>\nremote: this sandbox may not use");

    // Neither is in a template, in memory or on a disk.
    let encoded = "eC1hY2Nlc3MtdG9rZW46dGhlLWZvcmdlcy10b2tlbg";
    let search = format!("grep -ac -e {} -e {encoded} -e {SECRET} || [ $? = 1 ]", Forge::TOKEN);
    assert_eq!(rig.sh(&format!("cd {:?}; (zstdcat store/o*/chunks/*; cat ledger.db*) | ({search})", rig.data)), "0\n");

    let commit = forge.push("refs/pull/7/head", &[("index.html", "fork")]);
    let head = json!({"head": {"sha": commit, "ref": "main", "repo": {"id": 2}}, "base": {"repo": {"id": 1}}});
    let pull_request = |action| json!({"action": action, "number": 7, "pull_request": head});
    for name in ["github", "gitea", "gitlab"] {
        forge.deliver_with("guessed", name, "pull_request", &pull_request("opened")).refused(
            401,
            "unauthorized",
            "not signed",
        );
    }
    let elsewhere = json!({"ref": "refs/heads/mine", "after": later});
    assert_contains(forge.deliver("gitlab", "Push Hook", &elsewhere)["ignored"].as_str().unwrap(), "`branches`");
    forge.deliver("gitea", "pull_request", &pull_request("opened"));
    let (fork, _) = up(&rig, &["shop", "--ref", "pull/7"]);
    assert_eq!([page(&fork, "/"), page(&fork, "/length"), fork.sh("echo $KEY")], ["fork", "0\n", ""]);
    assert!(!fork.succeeds("git ls-remote http://169.254.77.1:7879/git"));
    assert_eq!(api.list("/v1/templates").len(), 6);
    assert_eq!(forge.deliver("github", "pull_request", &pull_request("closed"))["destroyed"], json!([fork.id]));
    assert_eq!(page(&main, "/"), "main");
    forge.push("refs/pull/8/head", &[(".devcontainer/devcontainer.json", r#"{"image": "mayfly/internal"}"#)]);
    assert_contains(&outcome(&mut rig.cli(&["up", "shop", "--ref", "pull/8"])).2, "`fork_templates`");
    mayfly(&rig, &["repo", "rm", "shop"]);
    let mut add = rig.cli(&["repo", "add", Forge::URL, "--token-env", "TOKEN"]);
    assert_contains(&mayfly_qemu_tests::succeeded(add.env("TOKEN", Forge::TOKEN)), "http://127.0.0.1:7878/v1/hooks/");
    assert!(api.list("/v1/templates")[4..].iter().all(|prebuild| prebuild["expires_at"].is_string()));
    rig.assert_clean();
}

const DEVCONTAINER: &str = r#"// As people write it.
{
	"build": { "dockerfile": "Dockerfile", "context": "..", "args": { "VERSION": "7" }, },
	"features": {
		"./local": {},
		"registry.web.test:5000/features/tool:1": { "flavour": "it's <<new" },
	},
	"workspaceFolder": "/code",
	"containerEnv": { "WHERE": "${containerWorkspaceFolder}" },
	"remoteEnv": { "PATH": "${containerEnv:PATH}:/extra", "MINE": "${localEnv:GIVEN:nothing}" },
	"hostRequirements": { "memory": "3gb" },
	"postStartCommand": "echo start >>order",
	"postCreateCommand": { "one": "echo post >>order", "two": ["sh", "-c", "echo post >>order"] },
	"updateContentCommand": ["sh", "-c", "echo update >>order"],
	"onCreateCommand": "echo create $(whoami) >>order",
}
"#;

#[test]
#[ignore = "it runs several builds: run `./dev build-tests`"]
fn up_follows_a_directorys_devcontainer_with_its_features_and_commands_in_order() {
    let Some((rig, _internet, registry)) = rig_with_registry(&[]) else { return };
    let label = json!([{"remoteUser": "app", "onCreateCommand": "echo image >>order"}]).to_string();
    let image = Image::new(
        json!({"Env": ["PATH=/bin"], "Labels": {"devcontainer.metadata": label}}),
        vec![Layer::busybox().unwrap().bytes()],
    );
    registry.push("library/dev", "latest", &image);
    let tool = json!({
        "id": "tool", "options": {"flavour": {"default": "old"}, "2nd-size": {"default": true}},
        "containerEnv": {"PATH": "/tool:${PATH}"}, "dependsOn": {format!("{}/features/first:1", Registry::MIRROR): {}},
    });
    registry.push(
        "features/tool",
        "1",
        &Image::feature(tool, "#!/bin/sh\necho tool $FLAVOUR $_ND_SIZE $_REMOTE_USER_HOME >>/installed"),
    );
    registry.push(
        "features/first",
        "1",
        &Image::feature(json!({"id": "first"}), "#!/bin/sh\necho first $(id -u) >>/installed"),
    );
    let local = json!({"installsAfter": [format!("{}/features/tool", Registry::MIRROR)], "postCreateCommand": "echo feature >>order"});
    let directory = rig.scratch.join("My Project");
    write_files(
        &directory,
        &[
            (".devcontainer/devcontainer.json", &format!("\u{feff}{}", DEVCONTAINER.replace('\n', "\r\n"))),
            (
                ".devcontainer/Dockerfile",
                "\u{feff}from dev\r\narg VERSION\r\nrun\techo $VERSION >/version\r\ncopy tool.conf /\r\n",
            ),
            (".devcontainer/local/devcontainer-feature.json", &local.to_string()),
            (
                ".devcontainer/local/install.sh",
                "#!/bin/sh\necho local $PATH >>/installed; echo 'export PATH=/nvm:$PATH' >/etc/profile",
            ),
            ("tool.conf", ""),
            (".gitignore", ".env"),
            (".env", "private"),
        ],
    );
    rig.sh(&format!("cd {directory:?}; git init -q; git remote add origin https://me:{SECRET}@web.test/a"));

    let (sandbox, log) = up(&rig, &["./My Project", "--env", "GIVEN=something"]);
    assert_contains(&log, "no OpenSSH server");
    assert_eq!(
        sandbox.sh("cat /version /tool.conf /installed"),
        "7\nfirst 0\ntool it's <<new true /tmp\nlocal /tool:/bin"
    );
    assert_eq!(sandbox.sh("echo $(cat order)"), "image create app update feature post post start");
    assert_eq!(sandbox.sh("echo $PWD $WHERE $PATH $MINE"), "/code /code /nvm:/tool:/bin:/extra something");
    assert!(sandbox.succeeds(&format!("[ ! -e .env ] && grep -q web.test .git/config && ! grep -r {SECRET} .")));
    assert_eq!(sandbox.created["memory_mb"], 3072);
    assert_eq!(sandbox.created["persistent"], true);
    sandbox.hibernate();
    sandbox.post("/wake", json!({"cold": true})).expect(200);
    assert_eq!(sandbox.sh("echo $(whoami) $PWD $MINE"), "app /code something");
    let (same, _) = up(&rig, &["./My Project", "--new"]);
    assert_eq!(same.sh("echo $MINE"), "nothing");
    assert_eq!(same.created["template_digest"], sandbox.created["template_digest"]);

    write_files(
        &directory,
        &[(".devcontainer/devcontainer.json", &DEVCONTAINER.replace("echo update >>order", "echo why; exit 9"))],
    );
    let (code, _, log) = outcome(&mut rig.cli(&["up", "./My Project"]));
    assert_eq!(code, 1);
    for part in ["The image has not changed", "] why", "updateContentCommand exited with 9"] {
        assert_contains(&log, part);
    }
    std::fs::remove_dir_all(directory.join(".devcontainer")).unwrap();
    let (bare, _) = up(&rig, &["./My Project", "--ephemeral"]);
    assert_eq!(
        bare.sh("echo $(whoami) $PWD; git status --short"),
        "user /workspaces/My Project\n?? .gitignore\n?? tool.conf"
    );
    assert_eq!(rig.api().list("/v1/sandboxes").iter().filter(|one| one["source"] == Value::Null).count(), 3);
    rig.assert_clean();
}
