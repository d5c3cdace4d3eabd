//! A real OCI registry in a rig's internet, with a private authority and a password, and images made by hand for it.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::EntryType;

use crate::appliance::Owned;
use crate::{Internet, Rig, eventually, given};

/// Of `Registry::LOGIN`, by bcrypt.
const PASSWORDS: &str = "builder:$2b$04$RUfEbJIv59Xgw4BDf7CF1OCRpbnHjRmLl.NO37/nb9bdIq4u46LT2";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

fn tool(name: &str) -> Option<PathBuf> {
    Some(given("MAYFLY_TEST_DEBIAN")?.join(name))
}

/// A tar whose entries may have any path.
pub struct Layer(tar::Builder<Vec<u8>>);

impl Default for Layer {
    fn default() -> Self {
        Self(tar::Builder::new(Vec::new()))
    }
}

impl Layer {
    /// A root with a shell, and the user `app`. Gives `None` after saying that the test is skipped.
    pub fn busybox() -> Option<Self> {
        let program = tool("busybox")?;
        let names = crate::succeeded(Command::new(&program).arg("--list"));
        let layer = Self::default().directory("bin", 0o755).directory("etc", 0o755).directory("tmp", 0o1777);
        let layer = layer.entry(EntryType::Regular, "bin/busybox", (0o755, 0), "", &std::fs::read(program).unwrap());
        let layer = layer.file("etc/passwd", "root:x:0:0::/:/bin/sh\napp:x:1234:1234::/tmp:/bin/sh\n");
        let names = names.lines().filter(|name| *name != "busybox");
        Some(names.fold(layer, |layer, name| layer.link(EntryType::Symlink, &format!("bin/{name}"), "busybox")))
    }

    pub fn entry(
        mut self,
        kind: EntryType,
        path: &str,
        (mode, owner): (u32, u64),
        target: &str,
        content: &[u8],
    ) -> Self {
        let mut header = tar::Header::new_ustar();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(owner);
        header.set_gid(owner);
        header.set_mtime(0);
        header.set_size(content.len() as u64);
        header.set_cksum();
        self.0.append(&header, content).unwrap();
        self
    }

    pub fn file(self, path: &str, content: &str) -> Self {
        self.entry(EntryType::Regular, path, (0o644, 0), "", content.as_bytes())
    }

    pub fn directory(self, path: &str, mode: u32) -> Self {
        self.entry(EntryType::Directory, path, (mode, 0), "", &[])
    }

    pub fn link(self, kind: EntryType, path: &str, target: &str) -> Self {
        self.entry(kind, path, (0o644, 0), target, &[])
    }

    /// For the next entry.
    pub fn attribute(mut self, name: &str, value: &[u8]) -> Self {
        self.0.append_pax_extensions([(&*format!("SCHILY.xattr.{name}"), value)]).unwrap();
        self
    }

    pub fn bytes(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }
}

fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

fn descriptor(kind: &str, bytes: &[u8]) -> Value {
    json!({"mediaType": kind, "digest": digest(bytes), "size": bytes.len()})
}

pub struct Image {
    manifest: Vec<u8>,
    blobs: Vec<Vec<u8>>,
}

impl Image {
    fn of(kinds: [&str; 2], config: Value, layers: Vec<Vec<u8>>) -> Self {
        let config = config.to_string().into_bytes();
        let described: Vec<_> = layers.iter().map(|layer| descriptor(kinds[1], layer)).collect();
        let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": descriptor(kinds[0], &config), "layers": described});
        Self { manifest: manifest.to_string().into(), blobs: [vec![config], layers].concat() }
    }

    pub fn new(config: Value, layers: Vec<Vec<u8>>) -> Self {
        let (ids, history): (Vec<_>, Vec<_>) =
            layers.iter().map(|layer| (digest(layer), json!({"created": "2020-01-01T00:00:00Z"}))).unzip();
        let config = json!({"architecture": "amd64", "os": "linux", "config": config, "rootfs": {"type": "layers", "diff_ids": ids}, "history": history});
        Self::of(["application/vnd.oci.image.config.v1+json", "application/vnd.oci.image.layer.v1.tar"], config, layers)
    }

    pub fn feature(description: Value, script: &str) -> Self {
        let files =
            Layer::default().file("devcontainer-feature.json", &description.to_string()).file("install.sh", script);
        Self::of(
            ["application/vnd.devcontainers", "application/vnd.devcontainers.layer.v1+tar"],
            json!({}),
            vec![files.bytes()],
        )
    }

    /// As an OCI archive.
    pub fn archive(&self, name: &str) -> Vec<u8> {
        let mut entry = descriptor(MANIFEST, &self.manifest);
        entry["annotations"] = json!({"org.opencontainers.image.ref.name": name});
        let index = json!({"schemaVersion": 2, "manifests": [entry]}).to_string();
        let layout =
            Layer::default().file("oci-layout", r#"{"imageLayoutVersion": "1.0.0"}"#).file("index.json", &index);
        let add = |layout: Layer, blob: &Vec<u8>| {
            layout.entry(EntryType::Regular, &format!("blobs/{}", digest(blob).replace(':', "/")), (0o644, 0), "", blob)
        };
        self.blobs.iter().chain([&self.manifest]).fold(layout, add).bytes()
    }
}

pub struct Registry {
    http: reqwest::blocking::Client,
    _servers: [Owned; 2],
}

impl Registry {
    /// It needs `LOGIN`.
    pub const PRIVATE: &str = "registry.web.test";
    /// It has the same images for anybody, and is the rig's mirror of Docker Hub.
    pub const MIRROR: &str = "registry.web.test:5000";
    pub const LOGIN: &str = "builder:registry-password";

    /// Adds the flags for it to the rig's. Gives `None` after saying that the test is skipped.
    pub fn attach(rig: &mut Rig, internet: &Internet) -> Option<Self> {
        let program = tool("docker-registry")?;
        let [authority, cert, key] = rig.make_certificates();
        let passwords = rig.scratch.join("passwords");
        std::fs::write(&passwords, PASSWORDS).unwrap();
        mayfly_types::tls::install_crypto();
        let trusted = reqwest::Certificate::from_pem(&std::fs::read(&authority).unwrap()).unwrap();
        let http =
            reqwest::blocking::Client::builder().no_proxy().tls_certs_only([trusted]).timeout(None).build().unwrap();
        let serve = |(port, auth): (u16, Value)| {
            let file = rig.scratch.join(format!("registry{port}.yml"));
            let storage = json!({"rootdirectory": rig.scratch.join("registry")});
            let listener = json!({"addr": format!(":{port}"), "tls": {"certificate": cert, "key": key}});
            let config = json!({"version": "0.1", "storage": {"filesystem": storage}, "http": listener, "auth": auth});
            std::fs::write(&file, config.to_string()).unwrap();
            let mut server = internet.command(&program);
            let server = Owned::start(server.arg("serve").arg(file).stdout(Stdio::null()).stderr(Stdio::null()));
            eventually("the registry serves", || http.get(format!("https://{}:{port}/v2/", Internet::WEB)).send());
            server
        };
        let _servers =
            [(443, json!({"htpasswd": {"realm": "test", "path": passwords}})), (5000, Value::Null)].map(serve);
        rig.flags.extend([
            "--ca-file".into(),
            authority,
            "--registry-mirror".into(),
            format!("docker.io={}", Self::MIRROR),
        ]);
        Some(Self { http, _servers })
    }

    pub fn push(&self, name: &str, tag: &str, image: &Image) {
        let base = format!("https://{}:5000/v2/{name}", Internet::WEB);
        for blob in &image.blobs {
            let started = self.http.post(format!("{base}/blobs/uploads/")).send().unwrap().error_for_status().unwrap();
            let upload =
                self.http.put(started.headers()["location"].to_str().unwrap()).query(&[("digest", digest(blob))]);
            upload.body(blob.clone()).send().unwrap().error_for_status().unwrap();
        }
        let manifest = self.http.put(format!("{base}/manifests/{tag}")).header("content-type", MANIFEST);
        manifest.body(image.manifest.clone()).send().unwrap().error_for_status().unwrap();
    }
}
