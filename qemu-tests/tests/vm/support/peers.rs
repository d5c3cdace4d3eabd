//! Other people's clients and servers, pointed at a rig.

use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use mayfly_qemu_tests::appliance::Owned;
use mayfly_qemu_tests::{Provider, Received, Rig, Turn, URL, eventually, succeeded, write_files};
use serde_json::{Value, json};

pub const LOOPBACK: [&str; 2] = ["--allow-outbound", "127.0.0.1/32"];

pub const TOKEN: &str = "tok-5ecret/+value";

pub fn script(rig: &Rig, name: &str) -> Option<Command> {
    let mut python = rig.python()?;
    python.arg(format!("{}/python/{name}.py", env!("CARGO_MANIFEST_DIR")));
    Some(python)
}

/// Starts an MCP server, and saves it as the connection `crm`.
pub fn mcp_server(rig: &Rig) -> Option<Owned> {
    let server = Owned::start(script(rig, "mcp_server")?.args(["8765", TOKEN]));
    let headers = json!({"Authorization": format!("Bearer {TOKEN}")});
    let connection = json!({"name": "crm", "type": "mcp", "url": "http://127.0.0.1:8765/mcp", "headers": headers});
    rig.api().post("/v1/connections", connection).expect(201);
    eventually("the MCP server listens", || TcpStream::connect("127.0.0.1:8765"));
    Some(server)
}

/// Checks that the types of the vendors' SDKs accept each request that the provider has had, and that they read its replies.
pub fn assert_vendors_accept(rig: &Rig, provider: &Provider) {
    let Some(mut python) = script(rig, "vendor_sdks") else { return };
    let describe = |request: Received| json!({"line": request.line, "body": request.body});
    let sent: Value = provider.server.received().into_iter().map(describe).collect();
    write_files(&rig.scratch, &[("sent.json", &sent.to_string())]);

    let both = Turn::Call(vec![("shell", json!({"command": "true"})), ("read_file", json!({"path": "/é"}))]);
    provider.script("sdk", [both, Turn::say("That is all")].into_iter().cycle().take(6));
    succeeded(python.args([&provider.server.url, Provider::KEY, "sent.json"]));
}

/// Points an E2B SDK at the rig. The key is spelt as older SDKs insist.
pub fn point_at<'a>(rig: &Rig, sdk: &'a mut Command) -> &'a mut Command {
    let urls = ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"].map(|name| (name, URL));
    sdk.envs(urls).env("E2B_DOMAIN", "localhost:7878").env("E2B_API_KEY", rig.api().key.replace("mf_", "e2b_"))
}

/// Starts a rig that serves TLS, and on whose host every name below `web.test` is the supervisor.
pub fn rig_with_domain() -> Rig {
    let mut rig = Rig::seeded(&["--preview-suffix", "web.test"]);
    let [authority, chain, key] = rig.make_certificates();
    rig.flags.extend(["--tls-cert".into(), chain, "--tls-key".into(), key]);
    rig.authority = Some(std::fs::read(&authority).unwrap());
    rig.serve_as_asked();
    rig.sh(&format!(
        "cd {:?}; echo nameserver 127.0.0.1 >resolv.conf; mount --bind resolv.conf /etc/resolv.conf
         dnsmasq --conf-file= --pid-file= --no-resolv --listen-address=127.0.0.1 --bind-interfaces \
           --local=/web.test/ --address=/web.test/127.0.0.1",
        rig.scratch
    ));
    rig
}

/// A command on the host of [`rig_with_domain`], with the two variables that an E2B SDK needs there, and its authority.
pub fn given_only_domain(rig: &Rig, program: &Path) -> Command {
    let mut command = rig.command("env");
    command.args(["-i", "E2B_DOMAIN=web.test:7878", &format!("E2B_API_KEY={}", rig.api().key.replace("mf_", "e2b_"))]);
    command.arg(format!("SSL_CERT_FILE={}/ca.pem", rig.scratch.display())).arg(program);
    command
}
