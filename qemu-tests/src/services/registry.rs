//! A real OCI registry in a rig's internet, with a private authority and a password.

use std::fs;
use std::process::Stdio;

use reqwest::blocking::Client;
use serde_json::{Value, json};

use crate::host::rig::Rig;
use crate::services::image::{Image, MANIFEST, debian_tool, digest};
use crate::services::internet::Internet;
use crate::support::process::Owned;
use crate::support::wait::eventually;

/// The password file for `Registry::LOGIN`, hashed by bcrypt.
const PASSWORDS: &str = "builder:$2b$04$RUfEbJIv59Xgw4BDf7CF1OCRpbnHjRmLl.NO37/nb9bdIq4u46LT2";

fn client_trusting(authority_file: &str) -> Client {
    mayfly_types::tls::install_crypto();
    let trusted = reqwest::Certificate::from_pem(&fs::read(authority_file).unwrap()).unwrap();
    Client::builder().no_proxy().tls_certs_only([trusted]).timeout(None).build().unwrap()
}

/// Two servers of the same images, which run until this is dropped.
pub struct Registry {
    http: Client,
    _servers: [Owned; 2],
}

impl Registry {
    /// The registry that needs `LOGIN`.
    pub const PRIVATE: &str = "registry.web.test";
    /// The registry that serves the same images to anybody. It is the rig's mirror of Docker Hub.
    pub const MIRROR: &str = "registry.web.test:5000";
    pub const LOGIN: &str = "builder:registry-password";

    /// Starts the registry, and adds its flags to the rig's. Gives `None` after saying that the test is skipped.
    pub fn attach(rig: &mut Rig, internet: &Internet) -> Option<Self> {
        let program = debian_tool("docker-registry")?;
        let [authority, cert, key] = rig.make_certificates();
        let passwords = rig.scratch.join("passwords");
        fs::write(&passwords, PASSWORDS).unwrap();
        let http = client_trusting(&authority);

        let serve = |port: u16, auth: Value| {
            let file = rig.scratch.join(format!("registry{port}.yml"));
            let storage = json!({"rootdirectory": rig.scratch.join("registry")});
            let listener = json!({"addr": format!(":{port}"), "tls": {"certificate": cert, "key": key}});
            let config = json!({"version": "0.1", "storage": {"filesystem": storage}, "http": listener, "auth": auth});
            fs::write(&file, config.to_string()).unwrap();

            let mut server = internet.command(&program);
            let server = Owned::start(server.arg("serve").arg(file).stdout(Stdio::null()).stderr(Stdio::null()));
            eventually("the registry serves", || http.get(format!("https://{}:{port}/v2/", Internet::WEB)).send());
            server
        };
        let private = serve(443, json!({"htpasswd": {"realm": "test", "path": passwords}}));
        let mirror = serve(5000, Value::Null);

        rig.flags.extend(["--ca-file".into(), authority]);
        rig.flags.extend(["--registry-mirror".into(), format!("docker.io={}", Self::MIRROR)]);
        Some(Self { http, _servers: [private, mirror] })
    }

    pub fn push(&self, name: &str, tag: &str, image: &Image) {
        let base = format!("https://{}:5000/v2/{name}", Internet::WEB);
        for blob in &image.blobs {
            let started = self.http.post(format!("{base}/blobs/uploads/")).send().unwrap().error_for_status().unwrap();
            let location = started.headers()["location"].to_str().unwrap();
            let upload = self.http.put(location).query(&[("digest", digest(blob))]);
            upload.body(blob.clone()).send().unwrap().error_for_status().unwrap();
        }
        let manifest = self.http.put(format!("{base}/manifests/{tag}")).header("content-type", MANIFEST);
        manifest.body(image.manifest.clone()).send().unwrap().error_for_status().unwrap();
    }
}
