//! A real git server in a rig's internet, with one private repository, and the webhooks that a forge would send.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use ring::hmac;
use serde_json::{Value, json};

use crate::appliance::Owned;
use crate::{Api, Internet, Reply, Rig, eventually, succeeded};

pub struct Forge {
    /// A clone, outside the rig.
    pub work: PathBuf,
    api: Api,
    /// The reply to its registration.
    pub registered: Value,
    _server: Owned,
}

pub fn write_files(directory: &Path, files: &[(&str, &str)]) {
    for (path, content) in files {
        fs::create_dir_all(directory.join(path).parent().unwrap()).unwrap();
        fs::write(directory.join(path), content).unwrap();
    }
}

impl Forge {
    pub const URL: &str = "http://git.web.test:3080/shop.git";
    pub const INDEX: &str = "http://git.web.test:3080/simple";
    pub const TOKEN: &str = "the-forges-token";

    /// Registers the repository as `shop`, with these settings beside its token.
    pub fn attach(rig: &Rig, internet: &Internet, settings: Value) -> Self {
        Self::attach_for(rig.api(), rig, internet, settings)
    }

    /// The same for another key's organization.
    pub fn attach_for(api: Api, rig: &Rig, internet: &Internet, mut settings: Value) -> Self {
        let root = rig.scratch.join("forge");
        let work = rig.scratch.join("shop");
        rig.sh(&format!("git init -q --bare -b main {root:?}/shop.git; git clone -q {root:?}/shop.git {work:?}"));
        let mut server = internet.command("python3");
        server.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/python/forge.py")).arg(root).args(["3080", Self::TOKEN]);
        let _server = Owned::start(server.stderr(Stdio::null()));
        eventually("the forge serves", || std::net::TcpStream::connect((Internet::WEB, 3080)));
        settings["token"] = Self::TOKEN.into();
        let registered = api.post("/v1/repositories", json!({"url": Self::URL, "settings": settings})).expect(201);
        Self { work, api, registered, _server }
    }

    #[track_caller]
    pub fn git(&self, arguments: &[&str]) -> String {
        let mut git = Command::new("git");
        git.args(["-c", "user.name=test", "-c", "user.email=test@web.test", "-c", "commit.gpgsign=false"]);
        succeeded(git.current_dir(&self.work).args(arguments)).trim().into()
    }

    /// Commits the files, pushes that to a whole reference, and gives its id.
    pub fn push(&self, reference: &str, files: &[(&str, &str)]) -> String {
        write_files(&self.work, files);
        self.git(&["add", "--all"]);
        self.git(&["commit", "--allow-empty", "--message", reference]);
        self.git(&["push", "origin", &format!("HEAD:{reference}")]);
        self.git(&["rev-parse", "HEAD"])
    }

    /// `forge` is `github`, `gitea` or `gitlab`.
    pub fn deliver_with(&self, secret: &str, forge: &str, event: &str, payload: &Value) -> Reply {
        let signature = hex::encode(hmac::sign(
            &hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()),
            payload.to_string().as_bytes(),
        ));
        let (header, proof) = match forge {
            "github" => ("x-hub-signature-256", format!("sha256={signature}")),
            "gitea" => ("x-gitea-signature", signature),
            _ => ("x-gitlab-token", secret.into()),
        };
        let path = format!("/v1/hooks/{}", self.registered["id"].as_str().unwrap());
        let request = Api::new("none", None).request("POST", &path).header(format!("x-{forge}-event"), event);
        Reply::read(request.header(header, proof).body(payload.to_string()).send().unwrap()).unwrap()
    }

    #[track_caller]
    pub fn deliver(&self, forge: &str, event: &str, payload: &Value) -> Value {
        self.deliver_with(self.registered["webhook_secret"].as_str().unwrap(), forge, event, payload).expect(200)
    }

    /// Pushes to `main`, tells the supervisor as GitHub would, and gives the prebuild once it is done.
    #[track_caller]
    pub fn release(&self, files: &[(&str, &str)]) -> Value {
        let push = json!({"ref": "refs/heads/main", "after": self.push("refs/heads/main", files)});
        self.api.built(&self.deliver("github", "push", &push)["build"])
    }
}
